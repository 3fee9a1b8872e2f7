"""The operations that the methods are made of: in plain torch, and in each device's own kernels."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gmdist.sampling.backends.base import Backend


def has_card_kernels(device: str) -> bool:
    return device.startswith("cuda") and find_spec("triton") is not None


def backend_for(device: str) -> Backend:
    import torch

    from gmdist.sampling.backends.base import Backend
    from gmdist.sampling.backends.cpu.backend import FusedCpu

    if has_card_kernels(device):
        from gmdist.sampling.backends.cuda.backend import FusedCuda

        return FusedCuda(torch.device(device))
    return FusedCpu() if device == "cpu" else Backend(torch.device(device))

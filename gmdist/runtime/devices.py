"""Choosing a device, and launching kernels on it. Torch is loaded only when it is needed."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gmdist.errors import GmdistError


def resolve_device(device: object) -> str:
    """The device's name, once it is known to work. "auto" is this process's GPU if it has one."""
    if device == "cpu":
        return "cpu"
    import torch

    try:
        resolved = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else str(device))
        torch.zeros(1, dtype=torch.float64, device=resolved)
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise GmdistError(
            f"device: {str(device)!r} cannot be used here ({cause}); run where there is one, or use 'cpu'"
        ) from None
    return "cpu" if resolved.type == "cpu" else str(resolved)


@contextmanager
def launching_triton(device: Any) -> Iterator[None]:
    """Triton runs on the current card, and builds its launcher with the machine's C compiler."""
    import torch

    try:
        with torch.cuda.device(device):
            yield
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        cause = f"{error.cmd[0]} failed" if isinstance(error, subprocess.CalledProcessError) else error
        raise GmdistError(
            f"device: Triton needs a C compiler and Python's headers to use the GPU ({cause}); "
            "install gcc and python3-dev, name a compiler in CC, or use 'cpu'"
        ) from error

"""The operations that a device must supply. Tensors are (unit, input, network)."""

import hashlib
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gmdist.network import Activation, Law
from gmdist.sampling import fused
from gmdist.sampling.generator import compiled_law


class Address(NamedTuple):
    """Names the random streams of one patch of one weight matrix, for a block of networks."""

    key0: int
    key1: int
    first_network: int
    first_unit: int
    tile: int
    stream: int


class Backend(Protocol):
    device: torch.device

    def multiply(self, law: Law, h: Tensor, scale: float, out: Tensor, address: Address, *, add: bool) -> None:
        """Set `out` to scale · W h, or add that to it, with a fresh W from `law` for each network."""

    def activate(self, activation: Activation, z: Tensor) -> Tensor: ...

    def squared_norms(self, h: Tensor) -> Tensor:
        """Σh² over units, in float64."""

    def any_outside(self, values: Tensor, low: float, high: float) -> bool:
        """Whether any nonzero value lies outside [low, high]."""


class FusedCpu:
    device = torch.device("cpu")

    def multiply(self, law: Law, h: Tensor, scale: float, out: Tensor, address: Address, *, add: bool) -> None:
        run = fused.one_input if h.shape[1] == 1 else fused.many_inputs
        run(compiled_law(law), h.contiguous().numpy(), scale, out.numpy(), tuple(address), add)

    def activate(self, activation: Activation, z: Tensor) -> Tensor:
        if activation.name != "tanh" or z.dtype != torch.float32:
            return activation.function(z)
        h = torch.empty(z.shape, dtype=z.dtype)
        fused.tanh(z.contiguous().numpy(), h.numpy())
        return h

    def squared_norms(self, h: Tensor) -> Tensor:
        out = torch.empty(h.shape[1:], dtype=torch.float64)
        fused.squared_norms(h.contiguous().numpy(), out.numpy())
        return out

    def any_outside(self, values: Tensor, low: float, high: float) -> bool:
        return bool(fused.any_outside(values.numpy(), low, high))


class Portable:
    """Plain torch, for any device with float64: weights are made in bounded patches."""

    _PATCH = 2**24

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def multiply(self, law: Law, h: Tensor, scale: float, out: Tensor, address: Address, *, add: bool) -> None:
        seed = int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=8).digest(), "little")
        generator = torch.Generator(self.device).manual_seed(seed)
        if not add:
            out.zero_()
        fan_in, _, networks = h.shape
        for patch in out.split(max(1, self._PATCH // (fan_in * networks))):
            shape = (2, len(patch), fan_in, networks)
            u, v = 1 - torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)
            patch += scale * torch.einsum("ujn,jmn->umn", law.from_uniforms(u, v).to(out.dtype), h.to(out.dtype))

    def activate(self, activation: Activation, z: Tensor) -> Tensor:
        return activation.function(z)

    def squared_norms(self, h: Tensor) -> Tensor:
        return h.double().square().sum(0)

    def any_outside(self, values: Tensor, low: float, high: float) -> bool:
        return bool((((values != 0) & (values < low)) | ~(values <= high)).any())


def backend_for(device: str) -> Backend:
    if device.startswith("cuda") and find_spec("triton"):
        from gmdist.sampling.triton_layer import FusedCuda

        return FusedCuda(torch.device(device))
    return FusedCpu() if device == "cpu" else Portable(torch.device(device))

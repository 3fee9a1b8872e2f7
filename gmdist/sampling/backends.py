"""The operations of a layer, in plain torch. Tensors are (unit, input, network)."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation, Law
from gmdist.sampling.probe import Probe, term, term_sizes
from gmdist.sampling.record import LEAST_NORM
from gmdist.theory.mixing import SLOPE_SHIFT


class Address(NamedTuple):
    """Names the random streams of one patch of one weight matrix, for a block of networks."""

    key0: int
    key1: int
    first_network: int
    first_unit: int
    tile: int
    stream: int


class Backend:
    """For any device with float64. A device's own kernels override what they do faster."""

    _PATCH = 2**24

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def multiply(self, law: Law, h: Tensor, scale: float, out: Tensor, address: Address, *, add: bool) -> None:
        """Set `out` to scale · W h, or add that to it, with a fresh W from `law` for each network."""
        seed = int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=8).digest(), "little")
        generator = torch.Generator(self.device).manual_seed(seed)
        if not add:
            out.zero_()
        fan_in, _, networks = h.shape
        for patch in out.split(max(1, self._PATCH // (fan_in * networks))):
            shape = (2, len(patch), fan_in, networks)
            u, v = 1 - torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)
            patch += scale * torch.einsum("ujn,jmn->umn", law.from_uniforms(u, v).to(out.dtype), h.to(out.dtype))

    def rotate(self, g: Tensor, h: Tensor, scale: float, width: int) -> Tensor:
        """scale · W h, where W is a corner of a uniform orthogonal matrix. The Gaussian `g` has its narrower side."""
        g = g.permute(2, 0, 1)
        if g.shape[2] == 1:
            frame = g / g.square().sum(1, keepdim=True).sqrt()
        else:
            q, r = torch.linalg.qr(g)
            frame = q * _diagonal_signs(r)[:, None]
        weights = (frame[:, :width] if len(h) <= width else frame[:, : len(h)].mT) * scale
        return (weights.contiguous() @ h.permute(2, 0, 1).contiguous()).permute(1, 2, 0).contiguous()

    def triangular_factor(self, h: Tensor) -> Tensor:
        """The R of H = QR, in float64, with no negative diagonal. H may be singular."""
        r = torch.linalg.qr(h.double().permute(2, 0, 1), mode="r").R
        return (r * _diagonal_signs(r)[..., None]).permute(1, 2, 0)

    def activate(self, activation: Activation, z: Tensor) -> Tensor:
        return activation.function(z)

    def probe(self, activation: Activation, z: Tensor, h: Tensor, q: Tensor, slopes: np.ndarray) -> Probe:
        bits = (q.float().view(torch.int32) >> SLOPE_SHIFT).clamp(0, len(slopes) - 1)
        slope = torch.from_numpy(slopes).to(self.device)[bits]
        terms = term(z, h, h if activation.odd else activation.function(-z), slope)
        size = q.clamp(*term_sizes(activation, float32=z.dtype == torch.float32))
        mean = terms.mean(0)
        scatter = self.squared_norms(terms.sub_(mean).div_(size.to(z.dtype))).sqrt() * size
        return Probe(len(z), (mean + slope * q).cpu().numpy(), scatter.cpu().numpy())

    def drop_ties(self, z: Tensor, least_square: Tensor) -> Tensor:
        return z.masked_fill_(z * z < least_square, 0)

    def squared_norms(self, h: Tensor) -> Tensor:
        """Σh² over units, in float64. One that underflows stays above zero."""
        norm = h.double().square().sum(0)
        return torch.maximum(norm, h.abs().amax(0).clamp(max=LEAST_NORM)) if h.dtype == torch.float64 else norm

    def root_fourths(self, h: Tensor, norms: Tensor) -> Tensor:
        """√Σh⁴ over units, given Σh²."""
        return (h.double().square() / norms.clamp(min=LEAST_NORM)).square().sum(0).sqrt() * norms

    def any_outside(self, values: Tensor, low: float, high: float) -> bool:
        """Whether any nonzero value lies outside [low, high]."""
        return bool((((values != 0) & (values < low)) | ~(values <= high)).any())


def _diagonal_signs(r: Tensor) -> Tensor:
    return torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1, 1)

"""Wᵀ Δ for the very W that a forward pass applied, still without a matrix. Tensors are (unit, column, network).

Weights that were made one by one are made again, from the same streams. A map that went through a thin factor,
H = Q R, has shown only W Q. The rest of W is still unseen, so it is drawn now, as a map of its own from Δ:

    Wᵀ Δ = Q (W Q)ᵀ Δ + Q⊥ (W Q⊥)ᵀ Δ.

With normal weights W Q⊥ is independent of W Q. With orthogonal ones it is uniform on the directions that are left.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gmdist.network import Affine
from gmdist.sampling.backends.cpu.backend import FusedCpu
from gmdist.sampling.methods.general.layout import as_columns
from gmdist.sampling.methods.general.maps import goes_by_factor
from gmdist.sampling.methods.gradients.tape import TapedMap
from gmdist.sampling.methods.random_map import RandomMap, thin_factor


def transposed(taped: TapedMap, delta: Tensor, spare_index: int, *, is_only_pass: bool) -> Tensor:
    """`spare_index` names streams that no map of the network uses. Several passes must all see one W."""
    draw, affine = replace(taped.draw, dtype=delta.dtype), taped.draw.layer
    backend, columns = draw.backend, len(taped.h) * affine.uses
    assert isinstance(backend, FusedCpu)
    by_factor = goes_by_factor(affine, len(taped.h))
    rank = columns if by_factor else affine.fan_in
    if draw.weight_law.independent:
        seen, scale = backend.empty((rank, *delta.shape[1:]), delta.dtype), math.sqrt(affine.weight_variance)
        of_convolve = columns > 1 or taped.window is not None  # as `in_one_tile` chose
        backend.transposed(draw.weight_law, delta, scale, seen, draw.weights_address, of_convolve=of_convolve)
        rest, gain = delta, affine.weight_variance * affine.width
    else:
        mirrors, scale = draw.mirrors(rank)
        turned = backend.rotate_back(mirrors, delta, scale, rank)
        seen, rest, gain = turned[:rank], turned[rank:], scale**2
    if not by_factor:
        return seen
    laws = replace(affine.laws, weight_variance=gain, bias_variance=0.0)
    unseen = replace(draw, index=spare_index, layer=Affine(len(rest), affine.fan_in - rank, laws))
    in_basis = torch.cat([seen, _applied(unseen, rest, may_factor=is_only_pass)])
    return backend.from_own_basis(as_columns(taped.h), in_basis)


def _applied(draw: RandomMap, x: Tensor, *, may_factor: bool) -> Tensor:
    if may_factor and goes_by_factor(draw.layer, x.shape[1]):
        x = thin_factor([x], draw.backend)
    return draw.in_one_tile(x) if draw.weight_law.independent else draw.rotated(x)

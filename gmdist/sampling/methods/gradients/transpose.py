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
from gmdist.network.parameters import Window
from gmdist.sampling.backends.cpu.backward import from_own_basis, multiply_back, rotate_back, with_projection
from gmdist.sampling.backends.cpu.transposes import add_by_taps
from gmdist.sampling.methods.general.layout import as_columns
from gmdist.sampling.methods.general.maps import goes_by_factor
from gmdist.sampling.methods.general.run import taps_of
from gmdist.sampling.methods.gradients.tape import TapedMap
from gmdist.sampling.methods.random_map import thin_factor


def transposed(taped: TapedMap, delta: Tensor, spare_index: int, *, is_only_pass: bool) -> Tensor:
    """`spare_index` names streams that no map of the network uses. Several passes must all see one W."""
    draw, affine = replace(taped.draw, dtype=delta.dtype), taped.draw.layer
    by_factor = goes_by_factor(affine, len(taped.h))
    rank = len(taped.h) * affine.uses if by_factor else affine.fan_in

    def unseen(x: Tensor, width: int, gain: float) -> Tensor:
        """A fresh map of the same law, with weights of variance gain / len(x)."""
        layer = Affine(len(x), width, replace(affine.laws, weight_variance=gain, bias_variance=0.0))
        fresh = replace(draw, index=spare_index, layer=layer)
        if is_only_pass and goes_by_factor(layer, x.shape[1]):
            x = thin_factor([x], draw.backend)
        return fresh.whole(x) if draw.weight_law.independent else fresh.rotated(x)

    if draw.weight_law.independent:
        seen, scale = draw.backend.empty((rank, *delta.shape[1:]), delta.dtype), math.sqrt(affine.weight_variance)
        multiply_back(draw.weight_law, delta, scale, seen, draw.weights_address, taped.multiplied)
        if not by_factor:
            return seen
        fresh = unseen(delta, affine.fan_in, affine.weight_variance * affine.width)
        return with_projection(as_columns(taped.h), seen, fresh)
    mirrors, scale = draw.mirrors(rank)
    turned = rotate_back(mirrors, delta, scale, rank)
    if not by_factor:
        return turned[:rank]
    rest = unseen(turned[rank:], affine.fan_in - rank, scale**2)
    return from_own_basis(as_columns(taped.h), torch.cat([turned[:rank], rest]))


def from_windows(values: Tensor, window: Window, inputs: int, positions: tuple[int, ...]) -> Tensor:
    """The transpose of reading windows: each position gets the sum over the taps that read it."""
    taps, sources = taps_of(window, inputs, positions)[0], inputs * math.prod(positions)
    by_tap = values.unflatten(0, (taps.shape[1], -1))
    sums = values.new_zeros(by_tap.shape[1], sources, values.shape[2])
    add_by_taps(by_tap.numpy(), taps.numpy(), sums.numpy())
    return sums

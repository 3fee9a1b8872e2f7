"""The operations that a backward pass adds to those of a Backend. Only the CPU has them."""

import sys

from torch import Tensor

from gmdist.network import Law
from gmdist.sampling.backends.base import Address
from gmdist.sampling.backends.cpu import grams, products, reflections, transposes, windows
from gmdist.sampling.backends.cpu.backend import may_go_by_gram, zero_factor
from gmdist.sampling.backends.cpu.generator import compiled_law


def multiply_back(law: Law, delta: Tensor, scale: float, out: Tensor, address: Address, inputs: int | None) -> None:
    """Set `out` to scale · Wᵀ Δ, for the W of `multiply` at this many inputs; or with None, of `convolve`."""
    arguments = compiled_law(law), delta.contiguous().numpy(), scale, out.numpy(), tuple(address)
    if inputs is None:
        transposes.many_columns(*arguments, (windows.TILE_UNITS, len(out)))
    elif inputs > 1:
        transposes.many_columns(*arguments, (2, min(products.ROWS_AT_ONCE, len(out))))
    elif delta.shape[1] > 1:
        transposes.many_columns(*arguments, (2, len(out)))
    else:
        transposes.one_column(*arguments)


def rotate_back(g: Tensor, delta: Tensor, scale: float, rows: int) -> Tensor:
    """The transpose of `rotate` on that many rows. Further rows hold the rest of Δ, turned but not scaled."""
    out = delta.new_empty(len(g), *delta.shape[1:])
    reflections.rotate(g.numpy(), delta.contiguous().numpy(), scale, out.numpy(), rows > len(delta))
    return out


def from_own_basis(h: Tensor, y: Tensor, first: int = 0) -> Tensor:
    """Q y, where Q is square and H = Q R for the R of `triangular_factor`, from the `first` network on.

    Both are contiguous, and `y` may be overwritten.
    """
    if h.dtype != y.dtype:  # Q must come from the machine code that gave R, so `y` is fitted into its type
        peaks = y.abs().amax(0).clamp_(min=sys.float_info.min)
        return from_own_basis(h, (y / peaks).to(h.dtype), first) * peaks
    reflections.triangular_factor(h.numpy(), zero_factor(h), y.numpy(), first)
    return y


def with_projection(h: Tensor, wanted: Tensor, y: Tensor) -> Tensor:
    """`y`, whose rows are i.i.d. Gaussians, conditioned on Qᵀ y = wanted for the thin Q of H. It may be overwritten."""
    done = 0
    if h.dtype == y.dtype and may_go_by_gram(h):
        done = grams.replace_projection(h.numpy(), wanted.numpy(), y.numpy())
    if done == h.shape[2]:
        return y
    y[: len(wanted), :, done:] = wanted[:, :, done:]  # the other rows have the same law in any basis
    return from_own_basis(h, y, done)

"""A function as polynomial pieces, which are halved until they fit it to rounding.

The pieces' edges then show where an integral must be cut, and a compiled loop can evaluate any user's function.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

#: The coefficients of a piece.
ORDER = 16
#: A piece fits if its error, times its width over its distance from zero, is this share of the function's size.
#: An integral feels no more than that, and so the halving ends even at a jump.
_TOLERANCE = 1e-13
#: An error below this share, which halving does not cut on either side, is the function's own rounding.
_NOISE = 1e-7
#: The most halvings within each starting piece. Oscillations are followed between these distances from zero.
_HALVINGS, _HALVINGS_OF_WAVES, _WAVES = 256, 4096, (1, 2**15)


class Pieces(NamedTuple):
    edges: np.ndarray
    #: Over (piece, power of y, power of x). x runs from −1 to 1 along a piece, and y is a parameter in that range.
    coefficients: np.ndarray
    #: The pieces fit up to this distance from zero. Further out the function has more detail than they can follow.
    resolved: float


@cache
def nodes(count: int) -> np.ndarray:
    """Chebyshev points from −1 to 1. With both ends among them, no kink can hide beyond the last."""
    return chebyshev.chebpts2(count) if count > 1 else np.zeros(1)


@cache
def _transforms(count: int) -> tuple[np.ndarray, np.ndarray]:
    """From values at the nodes to Chebyshev coefficients, and from those to powers' coefficients."""
    powers = np.zeros((count, count))
    for degree in range(count):
        powers[: degree + 1, degree] = chebyshev.cheb2poly(np.eye(degree + 1)[degree])
    return np.linalg.inv(chebyshev.chebvander(nodes(count), count - 1)), powers


def _along(matrix: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)


def to_chebyshev(values: np.ndarray, *axes: int) -> np.ndarray:
    """The coefficients of the polynomial that has these values at the nodes."""
    for axis in axes:
        values = _along(_transforms(values.shape[axis])[0], values, axis)
    return values


def to_powers(series: np.ndarray, *axes: int) -> np.ndarray:
    """A Chebyshev series in powers, for Horner's rule. That loses nothing where the series falls off."""
    for axis in axes:
        series = _along(_transforms(series.shape[axis])[1], series, axis)
    return np.ascontiguousarray(series)


def fit(function: Callable[[np.ndarray], np.ndarray], edges: np.ndarray, size: float) -> Pieces:
    """`function` takes points over (piece, node), and gives values over (piece, node of y, node).

    Zero must be one of the starting `edges`. `size` is a typical value, by which rounding is known.
    """
    low, high = edges[:-1], edges[1:]
    near, far = np.minimum(abs(low), abs(high)), np.maximum(abs(low), abs(high))
    allowed = np.where((near >= _WAVES[0]) & (near < _WAVES[1]), _HALVINGS_OF_WAVES, _HALVINGS)
    origin, parents_error = np.arange(len(low)), np.full(len(low), np.inf)
    values = function(_points(low, high))
    # A Gaussian that reaches a piece also covers all that is nearer to zero, so what is tiny beside that is nothing.
    outwards = np.argsort(far)
    highest = np.maximum.accumulate(np.r_[0, abs(values).max(axis=(1, 2))[outwards]])
    highest_within = highest[np.searchsorted(far[outwards], near, side="right")]
    lows, fitted = [], []
    while True:
        series = to_chebyshev(values, 2)
        error = abs(series[..., -2:]).max(axis=(1, 2))
        height = np.maximum(abs(values).max(axis=(1, 2)), highest_within[origin])
        fits = error * (high - low) <= _TOLERANCE * height * np.maximum(abs(low), abs(high))
        stalls = (error > parents_error / 4) & (error < _NOISE * np.maximum(height, size))
        fits |= stalls & np.roll(stalls, len(stalls) // 2)  # the two halves of a piece are that far apart
        allowed -= np.bincount(origin[~fits], minlength=len(allowed))
        halve = ~fits & (allowed[origin] >= 0)
        lows.append(low[~halve])
        fitted.append(series[~halve])
        if not halve.any():
            break
        middle = (low[halve] + high[halve]) / 2
        low, high = np.r_[low[halve], middle], np.r_[middle, high[halve]]
        origin, parents_error = np.tile(origin[halve], 2), np.tile(error[halve], 2)
        values = function(_points(low, high))
    starts = np.concatenate(lows)
    coefficients = to_powers(to_chebyshev(np.concatenate(fitted)[starts.argsort()], 1), 1, 2)
    return Pieces(np.r_[np.sort(starts), edges[-1]], coefficients, float(near[allowed < 0].min(initial=far.max())))


def _points(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The nodes of each piece. The ends are moved in by a few roundings, since a jump may lie on them."""
    points = (low + high)[:, None] / 2 + (high - low)[:, None] / 2 * nodes(ORDER)
    nudge = np.minimum(1e-15 * np.maximum(abs(low), abs(high)), (high - low) / 2)
    points[:, 0], points[:, -1] = low + nudge, high - nudge
    return points

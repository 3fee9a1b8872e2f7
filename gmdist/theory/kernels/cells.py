"""The correlation of φ(u) with φ(v) at many entries, by interpolating `integrals.py` where they crowd.

An entry is a point with three coordinates: the larger log variance, how far the other is below it, and the angle
acos |c|. That space is cut into cells. A cell with enough entries gets a polynomial, or is halved if none fits.
Whether it does depends on the entries alone, and never on which cells earlier calls have fitted.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gmdist.network import Activation
from gmdist.theory.kernels import dual_loops, integrals, pieces

#: The nodes along each axis of a cell.
_ORDER = 12
#: A polynomial fits if its last Chebyshev terms along each axis sum to this. Its error is some ten times less.
_TOLERANCE = 1e-9
#: Last terms that sum to this are dropped.
_NEGLIGIBLE = 1e-14
#: Fewer entries in a cell are integrated one by one.
_CROWD = 64
_MOST_HALVINGS = 30
#: The cells' edges in the angle. Only c = ±1 falls in the first cell, which has no width.
_ANGLES = np.r_[0, 0, math.pi / 2 * 4.0 ** np.arange(-13, 1)]
_AT_ONCE = 2**19

Corner = tuple[float, ...]


class _Fit(NamedTuple):
    #: The polynomial's coefficients, or None if it does not fit.
    powers: np.ndarray | None
    worst_axis: int


def correlations(activation: Activation, c: np.ndarray, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """For vectors of entries, none of them NaN."""
    values = np.empty(len(c))
    for start in range(0, len(c), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        values[part] = _correlations(activation, c[part], log_p[part], log_q[part])
    return values.clip(-1, 1, out=values)


def _correlations(activation: Activation, c: np.ndarray, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    points = np.stack([np.maximum(log_p, log_q), abs(log_p - log_q), np.arccos(np.minimum(abs(c), 1))])
    indices = np.empty((4, len(c)), int)
    indices[:2], indices[3] = np.floor(points[:2]), c < 0
    indices[2] = np.searchsorted(_ANGLES[1:-1], points[2])
    values = np.full(len(c), np.nan)
    for group in integrals.groups(integrals.flat_keys(indices)):
        larger, below, angle, is_negative = indices[:, group[0]].tolist()
        low, high = (larger, below, _ANGLES[angle]), (larger + 1, below + 1, _ANGLES[angle + 1])
        values[group] = _interpolate(activation, 1 - 2 * is_negative, low, high, points.take(group, axis=1))
    (left,) = np.isnan(values).nonzero()
    for sign, group in ((1, left[c[left] >= 0]), (-1, left[c[left] < 0])):
        if len(group):
            values[group] = _integrate(activation, sign, points[:, group])
    return values


def _integrate(activation: Activation, sign: int, points: np.ndarray) -> np.ndarray:
    larger, below, angles = points
    return integrals.correlations(activation, sign, angles, np.stack([larger, larger - below]))


def _interpolate(
    activation: Activation, sign: int, low: Corner, high: Corner, points: np.ndarray, halvings: int = 0
) -> np.ndarray:
    """At points within one cell. NaN where they are too few."""
    if points.shape[1] < _CROWD or halvings > _MOST_HALVINGS:
        return np.full(points.shape[1], np.nan)
    powers, axis = _fit(activation, sign, low, high)
    middle, widths = np.add(low, high) / 2, np.subtract(high, low)
    if powers is not None:
        return dual_loops.polynomial_values(powers, middle, 2 / np.where(widths > 0, widths, np.inf), points)
    cut_low, cut_high = ((*corner[:axis], middle[axis], *corner[axis + 1 :]) for corner in (low, high))
    values, is_low = np.empty(points.shape[1]), points[axis] < middle[axis]
    for within, start, end in ((is_low, low, cut_high), (~is_low, cut_low, high)):
        values[within] = _interpolate(activation, sign, start, end, points.compress(within, axis=1), halvings + 1)
    return values


@lru_cache(maxsize=4096)
def _fit(activation: Activation, sign: int, low: Corner, high: Corner) -> _Fit:
    shares = [(1 + pieces.nodes(_ORDER if end > start else 1)) / 2 for start, end in zip(low, high, strict=True)]
    axes = [start + (end - start) * share for start, end, share in zip(low, high, shares, strict=True)]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"))
    series = pieces.to_chebyshev(_integrate(activation, sign, grid.reshape(3, -1)).reshape(grid.shape[1:]), 0, 1, 2)
    # Along each axis, the size of the terms of each degree.
    sizes = [np.moveaxis(abs(series), axis, 0).sum(axis=(1, 2)) for axis in range(3)]
    errors = [max(each[-1], each[-2] / 10) if len(each) > 1 else 0 for each in sizes]
    if max(errors) > _TOLERANCE:
        return _Fit(None, int(np.argmax(errors)))
    kept = [slice(1 + np.flatnonzero(each > _NEGLIGIBLE).max(initial=0)) for each in sizes]
    return _Fit(pieces.to_powers(series[tuple(kept)], 0, 1, 2), 0)

"""The theory's inner loops on the CPU. Each works in place, most on rows of the NNGP's correlations.

A function that is linear on each side of zero has the arc-cosine kernel of Cho and Saul, "Kernel methods for deep
learning" (NIPS 2009). At the angle θ it is a multiple of the cosine, plus one of the remainder sin θ − θ cos θ.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from gmdist.runtime.jit import inline, kernel

#: Correlations this close to ±1 are ±1. Rounding must not part two equal inputs, since layers can magnify the gap.
SAME = 1e-14
#: The cubic pieces of an angle table, for each sign of the cosine.
TABLE_INTERVALS = 1024
#: The entries of a row that stay in cache through every layer, and through every term of a series.
_LAYERS_STRETCH, _SERIES_STRETCH = 512, 256


def remainder_ratio(u: np.ndarray) -> np.ndarray:
    """(sin θ − θ cos θ) / u^(3/2), where u = 1 − cos θ, by its series in θ so that nothing cancels."""
    angle = 2 * np.arcsin(np.sqrt(u / 2))
    terms = ((-1) ** (k + 1) * 2 * k * angle ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(1, 16))
    return sum(terms) / u**1.5


def _remainder_polynomial() -> tuple[float, ...]:
    """That ratio as a polynomial in x = 2u − 1, which is good to rounding."""
    x = chebyshev.chebpts1(16)
    return tuple(chebyshev.cheb2poly(chebyshev.chebfit(x, remainder_ratio((x + 1) / 2), len(x) - 1)))


#: Its coefficients, lowest first.
REMAINDER_POLYNOMIAL = _remainder_polynomial()


@kernel
def _snap(c: float) -> float:
    return math.copysign(1.0, c) if abs(c) > 1 - SAME else c


@kernel
def mix(row: np.ndarray, a: float, b: float, others_a: np.ndarray, others_b: np.ndarray) -> None:
    """The correlation after an affine map, from the shares of the weights and of the bias at each input."""
    for j in range(len(row)):
        row[j] = _snap(row[j] * a * others_a[j] + b * others_b[j])


@kernel
def mix_rows(before: np.ndarray, c: np.ndarray, shares: np.ndarray, others: np.ndarray) -> None:
    for i in range(len(c)):
        source, row = before[i], c[i]
        for j in range(len(row)):
            row[j] = source[j]
        mix(row, shares[0, i], shares[1, i], others[0], others[1])


@kernel
def place(c: np.ndarray, std: np.ndarray, others_std: np.ndarray, out: np.ndarray, top: int, mirror: bool) -> None:
    """Correlations as covariances, in the rows of `out` from `top`; and, to `mirror` them, in its columns."""
    for i in range(len(c)):
        source, row, scale = c[i], out[top + i], std[top + i]
        for j in range(len(source)):
            row[j] = source[j] * scale * others_std[j]
    if not mirror:
        return
    for j in range(c.shape[1]):
        column, scale = out[j], others_std[j]
        for i in range(max(j + 1 - top, 0), len(c)):
            column[top + i] = c[i, j] * std[top + i] * scale


@kernel
def _arc_cosine(row: np.ndarray, opposite: float, kink: float) -> None:
    """The polynomial is written out, in independent halves, so that the loop vectorises."""
    p = REMAINDER_POLYNOMIAL
    for j in range(len(row)):
        c = row[j]
        u = 1 - abs(c)
        x = 2 * u - 1
        x2 = x * x
        x4 = x2 * x2
        low = p[0] + p[1] * x + x2 * (p[2] + p[3] * x) + x4 * (p[4] + p[5] * x + x2 * (p[6] + p[7] * x))
        high = p[8] + p[9] * x + x2 * (p[10] + p[11] * x) + x4 * (p[12] + p[13] * x + x2 * (p[14] + p[15] * x))
        row[j] = (c if c > 0 else -opposite * c) + kink * u * math.sqrt(u) * (low + x4 * x4 * high)


def after_square(c: Any) -> Any:
    """E u²v² / E u⁴ = (1 + 2c²) / 3, for Gaussians of correlation c."""
    return c * c * (2 / 3) + 1 / 3


_after_square = inline(after_square)


@kernel
def power_layers(
    c: np.ndarray, shares: np.ndarray, others: np.ndarray, growth: int, opposite: float, kink: float
) -> None:
    """Every layer on one stretch of a row while it is in cache. Shares are over (map, weights or bias, input)."""
    for start in range(0, c.shape[1], _LAYERS_STRETCH):
        for i in range(len(c)):
            row = c[i, start : start + _LAYERS_STRETCH]
            for layer in range(len(shares)):
                if layer and growth == 2:
                    for j in range(len(row)):
                        row[j] = _after_square(row[j])
                elif layer and kink:  # without one, the activation is linear
                    _arc_cosine(row, opposite, kink)
                mix(row, shares[layer, 0, i], shares[layer, 1, i], others[layer, 0, start:], others[layer, 1, start:])


@kernel
def _horner_step(total: np.ndarray, c: np.ndarray, own: np.ndarray, others: np.ndarray, k: int, start: int) -> None:
    first, second = others[k + 1, start:], others[k, start:]
    a, b = own[k + 1], own[k]
    for j in range(len(c)):
        total[j] = (total[j] * c[j] + a * first[j]) * c[j] + b * second[j]


@kernel
def mehler_series(c: np.ndarray, own: np.ndarray, others: np.ndarray) -> None:
    """Σₖ own[i, k] others[k, j] cᵏ, for an even number of terms."""
    total = np.empty(_SERIES_STRETCH)
    for start in range(0, c.shape[1], len(total)):
        for i in range(len(c)):
            row = c[i, start : start + len(total)]
            total[:] = 0
            for k in range(len(others) - 2, -1, -2):
                _horner_step(total, row, own[i], others, k, start)
            for j in range(len(row)):
                row[j] = total[j]


@kernel
def look_up(c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Replace cosines by the table's values, which are cubic pieces in √(1 − |c|).

    Returns where it missed. There the piece is NaN, and the cosine is left as it was.
    """
    missed = np.empty(c.shape, np.bool_)
    for i in range(len(c)):
        row, missed_in_row = c[i], missed[i]
        for j in range(len(row)):
            position = math.sqrt(1 - abs(_snap(row[j]))) * TABLE_INTERVALS
            piece = min(np.uint32(position), np.uint32(TABLE_INTERVALS - 1))
            x = position - piece
            k = np.uint32(piece + TABLE_INTERVALS * (row[j] < 0))  # negative cosines have the second half
            value = ((table[k, 3] * x + table[k, 2]) * x + table[k, 1]) * x + table[k, 0]
            missed_in_row[j] = math.isnan(value)
            row[j] = row[j] if math.isnan(value) else value
    return missed


@kernel
def spline_values(x: np.ndarray, pieces: np.ndarray, start: float, step: float, end_slopes: np.ndarray) -> None:
    """A cubic spline on even knots, in place, continued by straight lines."""
    for i in range(len(x)):
        inside = min(max(x[i], start), start + step * (len(pieces) - 1e-9))
        k = np.uint32((inside - start) * (1 / step))
        t, beyond = inside - (start + k * step), x[i] - inside
        end_slope = end_slopes[int(beyond > 0)]
        x[i] = ((pieces[k, 0] * t + pieces[k, 1]) * t + pieces[k, 2]) * t + pieces[k, 3] + beyond * end_slope

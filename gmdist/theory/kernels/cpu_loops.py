"""The theory's inner loops on the CPU. Each works in place, most on rows of the NNGP's correlations."""

import math
from typing import Any

import numpy as np

from gmdist.runtime.jit import inline, kernel

#: Correlations this close to ±1 are ±1. Rounding must not part two equal inputs, since layers can magnify the gap.
SAME = 1e-14
TABLE_INTERVALS = 1024


def _remainder_ratio(u: np.ndarray) -> np.ndarray:
    """(sin θ − θ cos θ) / u^(3/2), where u = 1 − cos θ, by its series in θ so that nothing cancels."""
    angle = 2 * np.arcsin(np.sqrt(u / 2))
    return (
        sum((-1) ** (k + 1) * 2 * k * angle ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(1, 16)) / u**1.5
    )


# Interpolated in x = 2u − 1, and good to rounding.
_X = np.polynomial.chebyshev.chebpts1(16)
_P = tuple(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebfit(_X, _remainder_ratio((_X + 1) / 2), 15)))
#: Its coefficients, lowest first.
REMAINDER_POLYNOMIAL = _P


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
    for j in range(c.shape[1] * mirror):
        column, scale = out[j], others_std[j]
        for i in range(max(j + 1 - top, 0), len(c)):
            column[top + i] = c[i, j] * std[top + i] * scale


@kernel
def _arc_cosine(row: np.ndarray, opposite: float, kink: float) -> None:
    for j in range(len(row)):
        c = row[j]
        u = 1 - abs(c)
        x = 2 * u - 1
        x2 = x * x
        x4 = x2 * x2
        low = _P[0] + _P[1] * x + x2 * (_P[2] + _P[3] * x) + x4 * (_P[4] + _P[5] * x + x2 * (_P[6] + _P[7] * x))
        high = _P[8] + _P[9] * x + x2 * (_P[10] + _P[11] * x) + x4 * (_P[12] + _P[13] * x + x2 * (_P[14] + _P[15] * x))
        row[j] = (c if c > 0 else -opposite * c) + kink * u * math.sqrt(u) * (low + x4 * x4 * high)


def after_square(c: Any) -> Any:
    return c * c * (2 / 3) + 1 / 3


_after_square = inline(after_square)


@kernel
def power_layers(
    c: np.ndarray, shares: np.ndarray, others: np.ndarray, growth: int, opposite: float, kink: float
) -> None:
    """Every layer on one stretch of a row while it is in cache. Shares are over (map, weights or bias, input)."""
    for start in range(0, c.shape[1], 512):
        for i in range(len(c)):
            row = c[i, start : start + 512]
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
    total = np.empty(256)
    for start in range(0, c.shape[1], len(total)):
        for i in range(len(c)):
            row = c[i, start : start + len(total)]
            total[:] = 0
            for k in range(len(others) - 2, -1, -2):
                _horner_step(total, row, own[i], others, k, start)
            for j in range(len(row)):
                row[j] = total[j]


@kernel
def look_up(c: np.ndarray, table: np.ndarray) -> int:
    """Cubic pieces in ±√(1 − |c|). Where a piece is NaN, c is left there, shifted by 4; returns their count."""
    skipped = 0
    for i in range(len(c)):
        row = c[i]
        for j in range(len(row)):
            position = math.sqrt(1 - abs(_snap(row[j]))) * TABLE_INTERVALS
            piece = min(np.uint32(position), np.uint32(TABLE_INTERVALS - 1))
            x, k = position - piece, np.uint32(piece + TABLE_INTERVALS * (row[j] < 0))
            value = ((table[k, 3] * x + table[k, 2]) * x + table[k, 1]) * x + table[k, 0]
            skipped += value != value
            row[j] = value if value == value else row[j] + 4
    return skipped


@kernel
def spline_values(x: np.ndarray, pieces: np.ndarray, start: float, step: float, end_slopes: np.ndarray) -> None:
    """A cubic spline on even knots, in place, continued by straight lines."""
    for i in range(len(x)):
        inside = min(max(x[i], start), start + step * (len(pieces) - 1e-9))
        k = np.uint32((inside - start) * (1 / step))
        t, beyond = inside - (start + k * step), x[i] - inside
        x[i] = (
            ((pieces[k, 0] * t + pieces[k, 1]) * t + pieces[k, 2]) * t
            + pieces[k, 3]
            + beyond * end_slopes[int(beyond > 0)]
        )

"""The characteristic function of Σ wⱼhⱼ given h, for i.i.d. symmetric weights, and its sum over networks.

With v the sum's variance, s = t²/2 and pⱼ = hⱼ² / Σh², it is the product of φ_w(√(2 s v pⱼ)) over the units.

- For bounded weights, exp(s v) times that is an entire function of s, so its series (Edgeworth's) converges at every t.
- For weights that are Gaussian given a random variance, the series diverges or does not exist. But there φ_w is
  positive, so its logarithm can be tabulated, and summed over the two sizes of unit that stand for the layer.
"""

import math
from typing import NamedTuple

import numpy as np

from gmdist.runtime.jit import kernel
from gmdist.stats.bins import ORDER
from gmdist.stats.scale_mixture import bin_centres, bin_of, decay
from gmdist.stats.shares import TwoSizes

#: How many terms of the series are kept. More would lean on high powers of the shares, which three sums do not fix.
TERMS = ORDER
#: Networks are taken this many at a time, so that loops over them vectorise and stay in cache.
_BLOCK = 128
#: Where log(s v p) is tabulated, and how finely. Straight lines between the entries are right to 3e-5.
_LOG_LOW, _LOG_HIGH, _PER_LOG = -46.0, 12.0, 64


class Series(NamedTuple):
    """exp(x v + Σₖ factorsₖ · Pₖ (x v)ᵏ) in powers of x = −s, for each network. The sum starts at k = 2."""

    #: Over k from 0.
    factors: np.ndarray
    #: The first few Pₖ, and two sizes whose powers continue them.
    sizes: TwoSizes

    def coefficients(self, v: np.ndarray) -> np.ndarray:
        """Over (power of x, network), of the series that multiplies exp(x v)."""
        out, logs = np.empty((2, len(self.factors), len(v)))
        _coefficients(self.factors, *self.sizes, 0, len(v), v, np.zeros(len(v)), logs, out)
        return out

    def in_bins(self, v: np.ndarray, highest: float, rows: np.ndarray, count: int) -> np.ndarray:
        """Sums over (row, bin of v, power of x) of the series that multiply exp(x · centre). See `product_sums`."""
        centres = bin_centres(highest)
        table = np.zeros((count, len(centres), len(self.factors)))
        _fill(self.factors, *self.sizes, v, rows, centres, table)
        return table


def log_series(moments: np.ndarray) -> np.ndarray:
    """`Series.factors` of a law whose moments of order 0, 2, 4, … these are: its cumulants, times 2ᵏ / (2k)!."""
    terms = moments * [2**k / math.factorial(2 * k) for k in range(len(moments))]
    logs = np.zeros(len(terms))
    for n in range(1, len(terms)):
        logs[n] = terms[n] - sum(k * logs[k] * terms[n - k] for k in range(1, n)) / n
    return logs


@kernel
def _coefficients(
    factors: np.ndarray,
    sums: tuple[np.ndarray, ...],
    small: np.ndarray,
    large: np.ndarray,
    start: int,
    count: int,
    v: np.ndarray,
    offsets: np.ndarray,
    logs: np.ndarray,
    out: np.ndarray,
) -> None:
    """For `count` networks from `start`. Each one's exponent has the further term x · offset."""
    order, own = len(factors), slice(start, start + count)
    v, small, large = v[own], small[own], large[own]
    for k in range(2, order):
        row, before, earlier = logs[k], logs[k - 1], logs[k - 2]
        if k - 2 < len(sums):
            given = sums[k - 2][own]
            for i in range(count):
                row[i] = given[i]
        else:
            for i in range(count):
                row[i] = (small[i] + large[i]) * before[i] - small[i] * large[i] * earlier[i]
    power = logs[0]
    for i in range(count):
        power[i], logs[1, i], out[0, i] = v[i], offsets[i], 1.0
    for k in range(2, order):
        row, factor = logs[k], k * factors[k]
        for i in range(count):
            power[i] *= v[i]
            row[i] *= factor * power[i]
    # If f = exp(g) then f′ = g′ f, and `logs` now holds the coefficients of g′.
    for n in range(1, order):
        row, last, inverse = out[n], logs[n], 1 / n
        for i in range(count):
            row[i] = last[i] * inverse
        for k in range(1, n):
            slope, lower = logs[k], out[n - k]
            for i in range(count):
                row[i] += slope[i] * lower[i] * inverse


@kernel
def _fill(
    factors: np.ndarray,
    sums: tuple[np.ndarray, ...],
    small: np.ndarray,
    large: np.ndarray,
    v: np.ndarray,
    rows: np.ndarray,
    centres: np.ndarray,
    table: np.ndarray,
) -> None:
    logs, terms = np.empty((len(factors), _BLOCK)), np.empty((len(factors), _BLOCK))
    bins, offsets = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK)
    for start in range(0, len(v), _BLOCK):
        count = min(_BLOCK, len(v) - start)
        for i in range(count):
            bins[i] = min(bin_of(v[start + i]), len(centres) - 1)
            offsets[i] = v[start + i] - centres[bins[i]]
        _coefficients(factors, sums, small, large, start, count, v, offsets, logs, terms)
        for i in range(count):
            row, own = rows[start + i], bins[i]
            for k in range(len(factors)):
                table[row, own, k] += terms[k, i]


def slack_table(scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For weights that are Gaussian given these variances: 1 + log φ_w(√(2a)) / a, over log a. A Gaussian's is 0."""
    a = np.exp(np.arange(_LOG_LOW * _PER_LOG, _LOG_HIGH * _PER_LOG + 2) / _PER_LOG)
    near = a < 1
    logs = np.r_[
        np.log1p(np.expm1(-np.outer(a[near], scales)) @ weights),
        np.log(np.maximum(np.exp(-np.outer(a[~near], scales)) @ weights, 1e-300)),
    ]
    return np.asarray(1 + logs / a)


def product_sums(
    slack: np.ndarray, sizes: TwoSizes, v: np.ndarray, s: np.ndarray, rows: np.ndarray, count: int
) -> np.ndarray:
    """Over (row, s): the sum of the characteristic functions of the networks that are dealt to each of `count` rows."""
    out = np.zeros((count, len(s)))
    with np.errstate(divide="ignore"):
        places = (np.log(np.stack([sizes.small, sizes.large]) * v) - _LOG_LOW) * _PER_LOG
        _products(slack, places, np.stack(sizes.masses()), v, s, np.log(s) * _PER_LOG, rows, out)
    return out


@kernel
def _products(
    slack: np.ndarray,
    places: np.ndarray,
    masses: np.ndarray,
    v: np.ndarray,
    s: np.ndarray,
    shifts: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    gains, last = np.empty(len(s)), len(slack) - 2.0
    for i in range(len(v)):
        gains[:] = 0
        for size in range(2):
            for j in range(len(s)):
                place = min(max(places[size, i] + shifts[j], 0.0), last)
                below = np.uint32(place)
                gains[j] += masses[size, i] * (slack[below] + (place - below) * (slack[below + 1] - slack[below]))
        total, variance = out[rows[i]], v[i]
        for j in range(len(s)):
            total[j] += decay(s[j] * variance * (gains[j] - 1))

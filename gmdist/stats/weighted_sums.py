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
from gmdist.runtime.lanes import LANES, load, store
from gmdist.stats.bins import ORDER
from gmdist.stats.scale_mixture import bin_centres, bin_of, decay
from gmdist.stats.shares import TwoSizes

#: How many terms of the series are kept. More would lean on high powers of the shares, which three sums do not fix.
TERMS = ORDER
#: Where log(s v p) is tabulated, and how finely. Straight lines between the entries are right to 3e-5.
_LOG_LOW, _LOG_HIGH, _PER_LOG = -46.0, 12.0, 64


class Series(NamedTuple):
    """exp(x v + Σₖ factorsₖ · Pₖ (x v)ᵏ) in powers of x = −s, for each network. The sum starts at k = 2."""

    #: Over k from 0.
    factors: np.ndarray
    #: P₂, P₃ and P₄, and two sizes whose powers continue them.
    sizes: TwoSizes

    def in_bins(self, v: np.ndarray, highest: float, rows: np.ndarray, count: int) -> np.ndarray:
        """Sums over (row, bin of v, power of x) of the series that multiply exp(x · centre). See `product_sums`."""
        centres = bin_centres(highest)
        table, spare = np.zeros((count, len(centres), len(self.factors))), np.zeros(-len(v) % LANES)
        columns = v, *self.sizes.sums, self.sizes.small, self.sizes.large
        in_lanes = (np.concatenate([each, spare]) if len(spare) else each for each in columns)
        _fill(self.factors, *in_lanes, rows, centres, table)
        return table


def log_series(moments: np.ndarray) -> np.ndarray:
    """`Series.factors` of a law whose moments of order 0, 2, 4, … these are: its cumulants, times 2ᵏ / (2k)!."""
    terms = moments * [2**k / math.factorial(2 * k) for k in range(len(moments))]
    logs = np.zeros(len(terms))
    for n in range(1, len(terms)):
        logs[n] = terms[n] - sum(k * logs[k] * terms[n - k] for k in range(1, n)) / n
    return logs


@kernel
def _fill(
    factors: np.ndarray,
    v: np.ndarray,
    second: np.ndarray,
    third: np.ndarray,
    fourth: np.ndarray,
    small: np.ndarray,
    large: np.ndarray,
    rows: np.ndarray,
    centres: np.ndarray,
    table: np.ndarray,
) -> None:
    order = len(factors)
    # If f = exp(g) then f′ = g′ f. These hold the coefficients of x g′ and of f, each as lanes.
    slopes, terms, bins = np.zeros(order * LANES), np.ones(order * LANES), np.zeros(LANES, np.uint32)
    for start in range(0, len(rows), LANES):
        for lane in range(LANES):
            bins[lane] = min(bin_of(v[start + lane]), len(centres) - 1)
            slopes[LANES + lane] = v[start + lane] - centres[bins[lane]]
        power, low, high = load(v, start), load(small, start), load(large, start)
        now, after, later = load(second, start), load(third, start), load(fourth, start)
        for k in range(2, order):
            power = power * load(v, start)
            store(slopes, k * LANES, now * power * (k * factors[k]))
            now, after, later = after, later, (low + high) * later - low * high * after
        for n in range(1, order):
            total = load(slopes, n * LANES)
            for k in range(1, n):
                total = total + load(slopes, k * LANES) * load(terms, (n - k) * LANES)
            store(terms, n * LANES, total * (1 / n))
        for lane in range(min(LANES, len(rows) - start)):
            row, own = np.uint64(rows[start + lane]), bins[lane]
            for k in range(order):
                table[row, own, np.uint64(k)] += terms[np.uint64(k * LANES + lane)]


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

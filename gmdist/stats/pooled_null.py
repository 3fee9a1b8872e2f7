"""The large-sample law of a two-sample MMD if both samples came from their pooled distribution, and when it holds."""

from typing import NamedTuple

import numpy as np

from gmdist.stats.bins import Bins
from gmdist.stats.null import ChiSquareSum
from gmdist.stats.permutations import centred, kernel_less_one
from gmdist.stats.samples import Samples

#: The law holds when, in effect, this many rows of the smaller sample share the statistic's variance.
_ENOUGH_ROWS = 200
#: And this many pairs of them, which a narrow kernel makes scarce.
_ENOUGH_PAIRS = 2000
#: With fewer distinct values the statistic moves in steps, which take a hundred times the rows to smooth out.
_ENOUGH_VALUES = 16
#: The most bins whose spectrum is found, and otherwise the rows that stand for the pool.
_MOST_BINS, _SUBSAMPLE = 300, 1200
#: A subsample has missed rare rows if the whole pool is this many times as dissimilar.
_MISSED_ROWS = 1.15
_NO_NOISE = ChiSquareSum(np.zeros(0), np.zeros(0))


class PooledNull(NamedTuple):
    #: Up to a shift: the U-statistic, times nm/(n + m), is this less its mean.
    law: ChiSquareSum
    #: False when a few rows or pairs dominate, as with small samples and rare events. The variance is still of use.
    holds: bool


def pool(x: Samples, y: Samples, size: int) -> np.ndarray:
    """About `size` rows of both, in proportion."""
    share = min(1.0, size / (x.count + y.count))
    return np.vstack([each.subsample(max(round(share * each.count), 1)) for each in (x, y)])


def _well_shared(squares: np.ndarray, shares: np.ndarray, rows: int, values: int) -> bool:
    """Whether a sample of `rows` has enough effective rows and pairs, given the squares of the centred kernel."""
    by_row = squares @ shares
    total = by_row @ shares
    needed = _ENOUGH_ROWS if values >= _ENOUGH_VALUES else 100 * _ENOUGH_ROWS
    enough_rows = rows * total**2 > needed * (by_row**2 @ shares)
    return bool(enough_rows and (rows * total) ** 2 > _ENOUGH_PAIRS * (shares @ squares**2 @ shares))


def from_bins(bins: Bins, bandwidth: float, smaller: int) -> PooledNull | None:
    """The centred kernel's spectrum, with each bin as one weighted point. None if the bins do not suit that."""
    positions, moments = bins.without_folds()
    if len(positions) > _MOST_BINS:
        return None
    counts, offsets, offset_squares = moments.T[:3]
    shares = counts / counts.sum()
    gram = centred(kernel_less_one((positions + offsets / counts)[:, None] / bandwidth), shares)
    # Points leave out the spread within bins, which is all there is under a very wide kernel.
    within_bins = (offset_squares - offsets**2 / counts).sum() / counts.sum() / bandwidth**2
    if within_bins > 0.01 * shares @ gram.diagonal():
        return None
    weights = np.linalg.eigvalsh(gram * np.sqrt(np.outer(shares, shares)))
    weights = weights[weights > 1e-14]
    holds = _well_shared(gram**2, shares, smaller, len(positions))
    return PooledNull(ChiSquareSum(weights, np.ones_like(weights)), holds)


def from_subsample(x: Samples, y: Samples, bandwidth: float, dissimilarity: float) -> PooledNull:
    """Two χ² terms with the limit's cumulants 2 to 4, which a subsample's cycles of distinct rows estimate.

    `dissimilarity` is the mean of 1 − kernel over all pooled pairs. It tells if the subsample missed rare rows.
    """
    gram = kernel_less_one(pool(x, y, _SUBSAMPLE) / bandwidth)
    n, sums = len(gram), gram.sum(axis=0)
    if n < 4:
        return PooledNull(_NO_NOISE, False)
    # Centred so that the mean square is unbiased: the U-centring of Székely and Rizzo, "Partial distance correlation
    # with methods for dissimilarities", Annals of Statistics 42 (2014).
    centred = gram - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))
    np.fill_diagonal(centred, 0)
    squares = centred**2
    # `second`, `third` and `fourth` are the sums of those powers of the eigenvalues.
    second = squares.sum() / (n * (n - 3))
    if second < 1e-28:
        return PooledNull(_NO_NOISE, False)
    smaller, shares = min(x.count, y.count), np.full(n, 1 / n)
    typical = 1e-10 < dissimilarity < _MISSED_ROWS * -gram.mean()  # below, the statistic is lost in rounding
    distinct_rows = len(np.unique(sums.astype(np.float32)))  # equal rows have equal sums, but for rounding
    if not (typical and _well_shared(squares, shares, min(smaller, n), distinct_rows)):
        return PooledNull(ChiSquareSum(np.array([second**0.5]), np.ones(1)), False)
    paths = centred @ centred.T
    np.fill_diagonal(paths, 0)
    third = max(np.vdot(paths, centred) / (n * (n - 1) * (n - 2)), 1e-4 * second**1.5)
    retraced = (squares.sum(axis=0) ** 2).sum() - np.vdot(squares, squares)
    fourth = (np.vdot(paths, paths) - retraced) / (n * (n - 1) * (n - 2) * (n - 3))
    weight = float(np.clip(fourth / third, third / second, max(third ** (1 / 3), third / second)))
    # What the leading term leaves of the variance is nearly Gaussian: many small terms.
    dofs, small = third / weight**3, 1e-3 * second**0.5
    rest = max(second - dofs * weight**2, 0) / small**2
    return PooledNull(ChiSquareSum(np.array([weight, small]), np.array([dofs, rest])), True)

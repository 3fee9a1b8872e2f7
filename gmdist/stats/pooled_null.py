"""What a two-sample MMD would be if both samples came from their pooled distribution."""

import numpy as np
from scipy.spatial.distance import pdist, squareform

from gmdist.stats.bins import Bins
from gmdist.stats.null import ChiSquareSum
from gmdist.stats.samples import Samples

#: With fewer samples than this on either side, the large-sample law gives way to permutations.
PERMUTE_BELOW = 500
_PERMUTATIONS, _MOST_PERMUTED = 999, 1500
_MOST_BINS, _SUBSAMPLE = 300, 1200


def pool(x: Samples, y: Samples, size: int) -> np.ndarray:
    """About `size` rows of both, in proportion."""
    share = min(1.0, size / (x.count + y.count))
    return np.vstack([each.subsample(max(round(share * each.count), 1)) for each in (x, y)])


def _gram(points: np.ndarray, bandwidth: float) -> np.ndarray:
    """With zeros on its diagonal."""
    return squareform(np.exp(-pdist(points / bandwidth, "sqeuclidean") / 2))


def by_permutation(x: Samples, y: Samples, bandwidth: float) -> float:
    """Never 0, since the samples' own split counts as one of the permutations."""
    left, right = x.subsample(_MOST_PERMUTED), y.subsample(_MOST_PERMUTED)
    gram, signs = (
        _gram(np.vstack([left, right]), bandwidth),
        np.repeat([1 / len(left), -1 / len(right)], [len(left), len(right)]),
    )
    splits = np.vstack([signs, np.random.default_rng(0).permuted(np.tile(signs, (_PERMUTATIONS, 1)), axis=1)])
    statistics = np.einsum("pi,pi->p", splits @ gram, splits)
    return float(np.mean(statistics >= statistics[0] - 1e-12))


def from_bins(bins: Bins, bandwidth: float) -> ChiSquareSum | None:
    """The centred kernel's spectrum, with each bin as one weighted point. None if there are too many."""
    positions, moments = bins.without_blocks()
    if len(positions) > _MOST_BINS:
        return None
    counts, offsets = moments.T[:2]
    gram = _gram((positions + offsets / counts)[:, None], bandwidth) + np.eye(len(positions))
    shares = counts / counts.sum()
    means = gram @ shares
    weights = np.linalg.eigvalsh((gram - means - means[:, None] + means @ shares) * np.sqrt(np.outer(shares, shares)))
    return ChiSquareSum(weights[weights > 1e-14], np.ones((weights > 1e-14).sum()))


def from_subsample(x: Samples, y: Samples, bandwidth: float) -> ChiSquareSum:
    """One χ² with the limit's variance and skewness, which a subsample's distinct pairs and triples estimate."""
    gram = _gram(pool(x, y, _SUBSAMPLE), bandwidth)
    n, sums = len(gram), gram.sum(axis=0)
    if n < 4:
        return ChiSquareSum(np.zeros(0), np.zeros(0))
    centred = gram - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))
    np.fill_diagonal(centred, 0)
    second = (centred**2).sum() / (n * (n - 3))
    if second < 1e-28:
        return ChiSquareSum(np.zeros(0), np.zeros(0))
    weight = max((centred @ centred.T * centred).sum() / (n * (n - 1) * (n - 2)) / second, 1e-4 * second**0.5)
    return ChiSquareSum(np.array([weight]), np.array([second / weight**2]))

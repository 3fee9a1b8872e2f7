"""The squared MMD to a Gaussian in m dimensions: a U-statistic, with the Gaussian's terms in closed form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.runtime.threads import default_threads
from gmdist.stats.gaussian_null import gaussian_null
from gmdist.stats.pairs import group_count, kernel_sums, random_groups, standard_error
from gmdist.stats.samples import Samples


class JointTest:
    """Groups of samples against N(0, cov); or, given a `whiten` that was fitted to them, against N(0, I)."""

    def __init__(
        self, cov: np.ndarray, bandwidth: float, whiten: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        variances, self._axes = np.linalg.eigh(cov)
        # From here on, lengths are in bandwidths and the Gaussian's covariance is diagonal.
        self._spreads, self._bandwidth, self._whiten = np.maximum(variances, 0) / bandwidth**2, bandwidth, whiten
        self._gaussian_pairs = math.exp(-np.log1p(2 * self._spreads).sum() / 2)

    def add_up(self, group: np.ndarray, threads: int = 1) -> np.ndarray:
        """Sums that add across groups."""
        if len(group) < 2:
            return np.zeros(7)
        x = (self._whiten(group) if self._whiten else group @ self._axes) / self._bandwidth
        n, spreads, ones = len(x), self._spreads, np.ones((len(x), 1))
        sums = kernel_sums(x, np.hstack([ones, x]) if self._whiten else ones, threads) / (n - 1)
        others, gaussian = sums[:, 0], np.exp(-(x * x @ (1 / (1 + spreads)) + np.log1p(spreads).sum()) / 2)
        influence = 2 * (others - gaussian)
        if self._whiten:  # a sample also moves the mean and the covariance that whiten all the others
            gradient = 2 * (sums[:, 1:] - x * others[:, None] + x * gaussian[:, None] / (1 + spreads))
            shift, stretch = gradient.mean(axis=0), gradient.T @ x / n
            influence -= x @ shift + ((x @ stretch) * x).sum(axis=1) * self._bandwidth**2 / 2
        statistic = (n - 1) * others.mean() - 2 * gaussian.sum() + n * self._gaussian_pairs
        return np.array([n, 1, statistic, others.sum(), gaussian.sum(), influence.sum(), influence @ influence])

    def finish(self, sums: np.ndarray) -> tuple[float, float, float, float]:
        """The unbiased estimate, its standard error, the V-statistic and the p-value."""
        n, groups, statistic = sums[:3]
        similarity, cross, mean_influence, mean_square = sums[3:] / n
        unbiased = similarity - 2 * cross + self._gaussian_pairs
        law = gaussian_null(int(n), tuple(np.sqrt(self._spreads)), whitened=bool(self._whiten), groups=int(groups))
        _, null_variance = law.moments
        se = standard_error((mean_square - mean_influence**2) / (n - 1), null_variance / n**2)
        biased = unbiased + (1 - similarity) / n
        return float(unbiased - law.whitening_bias), se, float(biased), law.p_value(statistic)


def joint_mmd(samples: Samples, cov: np.ndarray | None, bandwidth: float) -> tuple[float, float, float, float]:
    samples.require_finite()
    test = (
        JointTest(np.eye(samples.dimensions), bandwidth, _whitener(samples))
        if cov is None
        else JointTest(cov, bandwidth)
    )
    groups = random_groups(samples, group_count(samples.count))
    return test.finish(np.sum([test.add_up(group, default_threads()) for group in groups], axis=0))


def _whitener(samples: Samples) -> Callable[[np.ndarray], np.ndarray]:
    """Through the triangular factor of the centred data, which does not square its condition number."""
    n, m = samples.count, samples.dimensions
    mean = sum((piece / n).sum(axis=0) for piece, _ in samples.pieces())
    factor: Any = np.empty((0, m))
    for piece, _ in samples.pieces():
        factor = np.linalg.qr(np.vstack([factor, piece - mean]), mode="r")
    sizes = np.maximum(np.abs(factor).max(axis=0), 1e-300)
    constant = sizes < 1e-14 * math.sqrt(n) * np.abs(mean)
    if n <= m or constant.any() or np.linalg.matrix_rank(factor / sizes, tol=1e-7) < m:
        raise GmdistError(
            f"{samples.name}: its {n:,} samples do not span all {m} columns, so it cannot be whitened; "
            "drop constant or dependent columns, or give cov"
        )
    inverse = np.linalg.inv(factor / sizes) * math.sqrt(n)
    return lambda rows: ((rows - mean) / sizes) @ inverse

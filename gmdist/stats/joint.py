"""The squared MMD to a Gaussian in m dimensions: a U-statistic, with the Gaussian's terms in closed form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.stats import null
from gmdist.stats.pairs import group_count, kernel_sums, random_groups
from gmdist.stats.samples import Samples


def joint_mmd(samples: Samples, cov: np.ndarray | None, bandwidth: float) -> tuple[float, float, float, float]:
    """The unbiased estimate, its standard error, the V-statistic and the p-value."""
    n, m = samples.count, samples.dimensions
    if not all(np.isfinite(piece).all() for piece, _ in samples.pieces()):
        samples.raise_not_finite()
    if cov is None:
        to_axes, variances = _whitener(samples), np.ones(m)
    else:
        variances, axes = np.linalg.eigh(cov)
        to_axes, variances = lambda rows: rows @ axes, np.maximum(variances, 0)
    # From here on, lengths are in bandwidths and the Gaussian's covariance is diagonal.
    spreads = variances / bandwidth**2
    groups = group_count(n)
    terms = np.zeros(4)  # Σ of: the mean kernel to the others, the same to the Gaussian, influence, influence²
    statistic = 0.0
    gaussian_pairs = math.exp(-np.log1p(2 * spreads).sum() / 2)
    for group in random_groups(samples, groups):
        x = to_axes(group) / bandwidth
        ones = np.ones((len(x), 1))
        sums = kernel_sums(x, np.hstack([ones, x]) if cov is None else ones) / (len(x) - 1)
        others, gaussian = sums[:, 0], np.exp(-(x * x @ (1 / (1 + spreads)) + np.log1p(spreads).sum()) / 2)
        influence = 2 * (others - gaussian)
        if cov is None:  # a sample also moves the mean and the covariance that whiten all the others
            gradient = 2 * (sums[:, 1:] - x * others[:, None] + x * gaussian[:, None] / (1 + spreads))
            shift, stretch = gradient.mean(axis=0), gradient.T @ x / len(x)
            influence -= x @ shift + ((x @ stretch) * x).sum(axis=1) * bandwidth**2 / 2
        terms += [others.sum(), gaussian.sum(), influence.sum(), influence @ influence]
        statistic += (len(x) - 1) * others.mean() + 1 - 2 * gaussian.sum() + len(x) * gaussian_pairs
    similarity, cross, mean_influence, mean_square = terms / n
    unbiased = similarity - 2 * cross + gaussian_pairs
    known = null.known_gaussian(tuple(np.sqrt(spreads)))
    whole = null.fitted_gaussian(m, 1 / bandwidth) if cov is None else known
    law = whole.plus(known, groups - 1)
    # The spread of the influences counts the pairs' own noise twice; its null value is taken off once.
    pair_noise = law.variance / n**2
    se = math.sqrt(max((mean_square - mean_influence**2) / (n - 1) - pair_noise, pair_noise))
    biased = unbiased + (1 - similarity) / n
    return float(unbiased - (whole.mean - known.mean) / n), se, float(biased), law.tail(statistic)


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

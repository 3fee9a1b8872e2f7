"""Exact cumulants of n·MMD² (biased) on n Gaussian samples, less the 1 that each sample's pair with itself adds."""

import itertools
import math
from functools import cache

import numpy as np
from scipy.special import expit, gammaln, hyp1f1, log_expit

_DEGREES = np.arange(2, 120)
Edges = tuple[tuple[int, int], ...]


def whitened_moments(n: int, m: int, beta: float) -> tuple[float, float, float]:
    """The mean, the variance and the kernel's mean over pairs, after centring and whitening, with bandwidth 1/β.

    Whitened columns span a random subspace of the n − 1 dimensions that centring leaves. The share B of a unit
    vector that lies in it follows a Beta law, and |xᵢ − xⱼ|² = 2nB, |xᵢ|² = (n − 1)B. By the Funk-Hecke formula,
    the Jacobi polynomials of degree k in two vectors' shares correlate as the Gegenbauer polynomial of degree 2k
    in the vectors' cosine, and unequal degrees not at all. Degree 1 drops out, since whitening fixes its sum.
    """
    a, b, k = m / 2, (n - 1 - m) / 2, _DEGREES
    c = a + b

    def log_rising(x: np.ndarray | float, count: np.ndarray) -> np.ndarray:
        return gammaln(x + count) - gammaln(x)

    log_norms = log_rising(a, k) + log_rising(b, k) - log_rising(c + k - 1, k) - log_rising(c, 2 * k) - gammaln(k + 1)

    def expansion(rate: float) -> tuple[float, np.ndarray]:
        """Of exp(−rate B): its mean, and its coefficients up to sign, by Rodrigues' formula."""
        with np.errstate(divide="ignore"):
            logs = k * math.log(rate) + log_norms / 2 + np.log(hyp1f1(a + k, c + 2 * k, -rate))
        return _beta_laplace(a, b, rate), np.exp(logs)

    pair_mean, pair = expansion(n * beta**2)
    single_mean, single = expansion((n - 1) * beta**2 / (2 + 2 * beta**2))
    pair_weight, single_weight = 2 / n, -2 * math.exp(-a * math.log1p(beta**2))
    pairs = n * (n - 1) / 2
    gaussian_pairs = math.exp(-a * math.log1p(2 * beta**2))
    mean = (n - 1) * pair_mean + n * single_weight * single_mean + n * gaussian_pairs

    cosines = np.array([0, 1 / 2, 1 / (n - 1), math.sqrt(n / (2 * n - 2))])
    apart, linked_pairs, two_singles, own_pair = _gegenbauer(n - 1, cosines)[2 * k].T
    pair, single = pair_weight * pair, single_weight * single
    variance = np.sum(
        pair**2 * pairs * (1 + 2 * (n - 2) * linked_pairs + (n - 2) * (n - 3) / 2 * apart)
        + 2 * pair * single * pairs * (2 * own_pair + (n - 2) * apart)
        + single**2 * n * (1 + (n - 1) * two_singles)
    )
    # A narrow kernel needs more degrees. There each pair correlates only with itself.
    if beta > 1:
        all_degrees = _beta_laplace(a, b, 2 * n * beta**2) - pair_mean**2
        degree_one = n * beta**2 * math.sqrt(a * b / (c + 1)) / c * hyp1f1(a + 1, c + 2, -n * beta**2)
        variance += pairs * max(pair_weight**2 * (all_degrees - degree_one**2) - pair @ pair, 0)
    return mean, float(variance), pair_mean


def _beta_laplace(a: float, b: float, rate: float) -> float:
    """E exp(−rate B) for B ~ Beta(a, b), by the trapezoid rule in logit B. `hyp1f1` loses digits as b grows."""
    spread = math.sqrt(1 / a + 1 / b)
    low, high = math.log(a / (b + rate)) - 10 * spread - 40 / a, math.log(a / b) + 10 * spread + 40 / b
    logits = np.arange(low, high, min(spread / 3, 0.2))
    logs = a * log_expit(logits) + b * log_expit(-logits)
    return float(np.average(np.exp(-rate * expit(logits)), weights=np.exp(logs - logs.max())))


def _gegenbauer(dimensions: int, cosines: np.ndarray) -> np.ndarray:
    """Over (degree, cosine), scaled to be 1 at 1. SciPy's own scaling overflows in many dimensions."""
    rows = [np.ones_like(cosines), cosines]
    for k in range(1, 2 * _DEGREES[-1]):
        rows.append(((2 * k + dimensions - 2) * cosines * rows[-1] - k * rows[-2]) / (k + dimensions - 2))
    return np.array(rows)


def known_cumulants(n: float, betas: np.ndarray) -> tuple[float, float, float]:
    """The first three, against a given Gaussian whose principal standard deviations are `betas` bandwidths.

    The statistic is Σᵢⱼ h(xᵢ, xⱼ) / n, with h the centred kernel. A product of terms has mean zero unless
    each of its samples appears twice, which leaves the few patterns below.
    """

    def mean(*edges: tuple[int, int]) -> float:
        eigenvalues, signs = _expanded(edges)
        return float(signs @ np.exp(-np.log1p(eigenvalues[..., None] * betas**2).sum(axis=(1, 2)) / 2))

    own, pair = (0, 0), (0, 1)
    own_mean, own_square, pair_square = mean(own), mean(own, own), mean(pair, pair)
    variance = (own_square - own_mean**2) / n + 2 * (n - 1) / n * pair_square
    one_sample = mean(own, own, own) - 3 * own_square * own_mean + 2 * own_mean**3
    two_samples = (
        6 * mean(own, (1, 1), pair) + 12 * (mean(own, pair, pair) - own_mean * pair_square) + 4 * mean(pair, pair, pair)
    )
    three_samples = 8 * mean(pair, (1, 2), (2, 0))
    return own_mean, variance, (one_sample + (n - 1) * two_samples + (n - 1) * (n - 2) * three_samples) / n**2


@cache
def _expanded(edges: Edges) -> tuple[np.ndarray, np.ndarray]:
    """A product of centred kernels as a signed sum of products of plain ones, each a graph on samples.

    Centring keeps each end of an edge, or replaces it by a fresh sample and flips the sign. A graph's mean is
    det(1 + β² L)^(−1/2) in each dimension, so this returns the eigenvalues of each Laplacian L, and the signs.
    """
    ends = np.ravel(edges)
    fresh = np.array(list(itertools.product([False, True], repeat=len(ends))))
    # The constant 1 of a sample paired with itself is left out.
    for index, (first, second) in enumerate(edges):
        if first == second:
            fresh = fresh[fresh[:, 2 * index] | fresh[:, 2 * index + 1]]
    samples = np.where(fresh, ends.max() + 1 + np.arange(len(ends)), ends)
    indicators = np.eye(samples.max() + 1)[samples]
    incidence = indicators[:, ::2] - indicators[:, 1::2]
    eigenvalues = np.linalg.eigvalsh(incidence @ incidence.mT)
    return np.where(eigenvalues > 1e-9, eigenvalues, 0), (-1.0) ** fresh.sum(axis=1)

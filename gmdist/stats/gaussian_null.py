"""The p-value of an MMD to a Gaussian, at any number of samples, dimension and bandwidth.

The statistic is n·MMD² (biased), less the 1 that each sample's pair with itself adds: under a narrow kernel
that 1 would round the rest away. Its mean and variance are exact. Its shape is the large-sample law's, with the
skewness adjusted to n; where that is not close enough, Gaussian samples are simulated.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gmdist.stats import null
from gmdist.stats.null_moments import known_cumulants, whitened_moments

#: Simulation stops at this many draws beyond the statistic, or at a budget of draws or of pairs.
_ENOUGH_EXTREME, _MOST_DRAWS, _MOST_PAIRS = 500, 100_000, 2e9
_PAIRS_IN_A_BATCH, _MOST_DRAWS_IN_A_BATCH = 10**6, 5000
#: Fewer draws than this cannot give a p-value of 0.05.
_FEWEST_DRAWS = 20
#: Fewer draws than this resolve the tail worse than a roughly right shape does.
_USEFUL_DRAWS = 2000
#: The large-sample shape needs this many samples, and after whitening this many more than there are dimensions.
_FEW_SAMPLES, _FEW_SPARE_SAMPLES = 16, 6
#: A kernel that adds more skewness than this sees only a few close pairs.
_SPARSE_SKEWNESS = 0.3
#: A narrower kernel is taken as this one, and then only samples that all but coincide are evidence.
_LARGEST_BETA = 1e7
#: A kernel is wide when a sample's mean squared norm, in bandwidths, is below this.
_WIDE_KERNEL = 0.1
#: A number of samples at which cumulants have reached their limit.
_ENDLESS = 1e30


@dataclass(frozen=True)
class GaussianNull:
    count: int
    #: The Gaussian's principal standard deviations, in bandwidths.
    betas: tuple[float, ...]
    #: Whether the samples were centred and whitened first.
    whitened: bool
    #: The statistic is summed over this many random groups of the samples.
    groups: int = 1

    def p_value(self, statistic: float) -> float:
        """Never 0 or NaN."""
        if self._is_constant:
            return 1.0
        statistic -= self._rounding
        if self._limit_is_exact:
            return self._limit.tail(statistic + self.groups)
        mean, variance = self.moments
        deviations = (statistic - mean) / math.sqrt(variance)
        if (shape := self._shape) is None:
            bound = 1 / (1 + min(max(deviations, 0), 1e150) ** 2)  # Cantelli's inequality
        elif self._is_cramped and self._affordable_draws >= _USEFUL_DRAWS:
            bound = shape.with_skewness(shape.skewness + 1).standard_tail(deviations)  # heavier than it ever is
            if not bound < 1 / _MOST_DRAWS:  # simulation can resolve it, so it alone decides
                bound = 1.0
        else:
            return shape.standard_tail(deviations)
        if bound < 1 / _MOST_DRAWS or self.groups > 1 or self._affordable_draws < _FEWEST_DRAWS:
            return bound
        return min(self._simulated_p_value(statistic), bound)

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The statistic's mean and variance."""
        if self._limit_is_exact:
            mean, variance = self._limit.mean - self.groups, self._limit.variance
        else:
            mean, variance, _ = self._known
            copies = self.groups
            if self.whitened:  # each further group adds the noise of the pairs that are left out
                whole_mean, whole_variance, _ = self._whitened
                mean, variance = whole_mean + (copies - 1) * mean, whole_variance + (copies - 1) * variance
            else:
                mean, variance = copies * mean, copies * variance
        return mean, max(variance, 1e-300)

    @property
    def whitening_bias(self) -> float:
        """The U-statistic's mean."""
        if not self.whitened:
            return 0.0
        mean, _, pair_mean = self._whitened
        return (mean + pair_mean) / self.count

    @property
    def _is_constant(self) -> bool:
        """Whitening turns any m + 1 samples into a regular simplex."""
        return self.whitened and self.count <= len(self.betas) + 1

    @cached_property
    def _known(self) -> tuple[float, float, float]:
        return known_cumulants(self.count / self.groups, np.array(self.betas))

    @cached_property
    def _whitened(self) -> tuple[float, float, float]:
        if self._is_constant:  # an error bar still needs a scale
            return 0, self._known[1], 0
        return whitened_moments(self.count, len(self.betas), self.betas[0])

    @cached_property
    def _limit(self) -> null.ChiSquareSum:
        """The law for endlessly many samples."""
        if self.whitened and self.groups == 1:
            return null.fitted_gaussian(len(self.betas), self.betas[0])
        known = null.known_gaussian(self.betas)
        whole = null.fitted_gaussian(len(self.betas), self.betas[0]) if self.whitened else known
        return whole.plus(known, self.groups - 1)

    @cached_property
    def _spread(self) -> float:
        """The mean squared norm of a sample, in bandwidths."""
        return sum(beta**2 for beta in self.betas)

    @cached_property
    def _limit_is_exact(self) -> bool:
        """Whether the finite-sample formulas would add more rounding than they remove error."""
        if not self.whitened:  # a wide kernel sees only the samples' mean, which is Gaussian at any n
            return self._spread < _WIDE_KERNEL and self._limit.skewness * self._limit.variance**1.5 < 1e-11
        if self.count > 10**4 * len(self.betas) ** 2.5 * max(1, self._spread):
            return True
        return self._spread < _WIDE_KERNEL and math.sqrt(self._limit.variance) < 1e-13 * self.count

    @cached_property
    def _rounding(self) -> float:
        """The statistic's own error, which must not pass for evidence."""
        if max(self.betas) == _LARGEST_BETA:
            return 4 * self.count / _LARGEST_BETA
        if len(self.betas) == 1:
            return 1e-15 + 1e-11 * min(self._spread, 1) ** 4
        return 1e-250 + 4e-16 * self.count * math.prod((1 + 2 * beta**2) ** -0.5 for beta in self.betas)

    @cached_property
    def _shape(self) -> null.ChiSquareSum | None:
        """The statistic's law up to location and scale, or None if it must be simulated."""
        n, m = self.count, len(self.betas)
        if n < _FEW_SAMPLES or self._known[1] < 1e-150:
            return None
        _, variance, third = self._known
        _, limit_variance, limit_third = known_cumulants(_ENDLESS, np.array(self.betas))
        added = (third / variance**1.5 - limit_third / limit_variance**1.5) / math.sqrt(self.groups)
        if added > _SPARSE_SKEWNESS:
            return None
        if self.whitened:
            if n - m < _FEW_SPARE_SAMPLES:
                return None
            # Whitening's own skewness has no closed form. These two terms are fitted to simulations.
            added += 0.75 * (1 - 1 / m) / math.sqrt(n) + 0.8 * max(1 - self._spread, 0) * min(1, 150 / n) / m
        return self._limit.with_skewness(self._limit.skewness + added)

    @property
    def _is_cramped(self) -> bool:
        """Whether whitening leaves the samples so little freedom that `_shape` is only roughly right."""
        return self.whitened and self._spread > 2 and self.count < 3 * len(self.betas)

    @property
    def _work_per_draw(self) -> float:
        """In pairs. Drawing, whitening and multiplying the coordinates cost something too."""
        return self.count**2 + (5 * self.count + self.count**2 / 20) * len(self.betas)

    @property
    def _affordable_draws(self) -> float:
        return min(_MOST_DRAWS, _MOST_PAIRS / self._work_per_draw)

    def _simulated_p_value(self, statistic: float) -> float:
        """The samples count as one of the draws (Besag and Clifford, "Sequential Monte Carlo p-values", 1991)."""
        size = max(1, min(int(_PAIRS_IN_A_BATCH / self._work_per_draw), _MOST_DRAWS_IN_A_BATCH))
        drawn = extreme = 0
        while extreme < _ENOUGH_EXTREME and drawn + size <= self._affordable_draws:
            extreme += int((_simulate(self, drawn, size) >= statistic).sum())
            drawn += size
        return (1 + extreme) / (1 + drawn)


@lru_cache(maxsize=256)
def gaussian_null(count: int, betas: tuple[float, ...], *, whitened: bool, groups: int = 1) -> GaussianNull:
    """Cached, so that tests of one shape share their moments."""
    return GaussianNull(int(count), tuple(min(float(beta), _LARGEST_BETA) for beta in betas), whitened, groups)


@lru_cache(maxsize=4096)
def _simulate(law: GaussianNull, first: int, size: int) -> np.ndarray:
    """The statistic of `size` Gaussian samples. They are the same each time, so a p-value can be reproduced."""
    n, betas = law.count, np.array(law.betas)
    x = np.random.default_rng([n, len(betas), first]).standard_normal((size, n, len(betas)))
    if law.whitened:
        x -= x.mean(axis=1, keepdims=True)
        x = x @ np.linalg.inv(np.linalg.cholesky(x.mT @ x / n + 1e-15 * np.eye(len(betas)))).mT
    x *= betas
    # The kernel between all pairs, from −|a − b|²/2 = a·b − |a|²/2 − |b|²/2.
    half_norms, logs = (x * x).sum(axis=2) / 2, x @ x.mT
    logs -= half_norms[:, :, None]
    logs -= half_norms[:, None, :]
    pairs = np.exp(logs.clip(-600, 0, out=logs), out=logs)
    pairs[:, range(n), range(n)] = 0
    # The kernel's mean between each sample and the Gaussian, and between the Gaussian and itself.
    cross = np.exp(-(x * x @ (1 / (1 + betas**2)) + np.log1p(betas**2).sum()) / 2)
    gaussian_pairs = math.exp(-np.log1p(2 * betas**2).sum() / 2)
    return pairs.sum(axis=(1, 2)) / n - 2 * cross.sum(axis=1) + n * gaussian_pairs

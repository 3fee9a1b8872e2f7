"""A centred Gaussian mixture as a distribution object."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """N(0, V) mixed over `variances`, plus an independent shift. It follows SciPy's frozen distributions.

    Components of variance zero are point masses. `cdf` and `sample` include them; `pdf` is the density of
    the rest, so it integrates to 1 − `atom` when there is no shift.
    """

    variances: np.ndarray = field(repr=False)
    weights: np.ndarray = field(repr=False)
    shifts: np.ndarray = field(default_factory=lambda: np.zeros(1), repr=False)
    shift_weights: np.ndarray = field(default_factory=lambda: np.ones(1), repr=False)

    def __repr__(self) -> str:
        return f"GaussianMixture(variance={self.var():.6g}, atom={self.atom:.6g})"

    @property
    def atom(self) -> float:
        """The probability of exactly zero."""
        return float(self.weights[self.variances == 0].sum() * self.shift_weights[self.shifts == 0].sum())

    def mean(self) -> float:
        return float(self.shift_weights @ self.shifts)

    def var(self) -> float:
        return float(self.weights @ self.variances + self.shift_weights @ (self.shifts - self.mean()) ** 2)

    def std(self) -> float:
        return math.sqrt(self.var())

    def pdf(self, x: ArrayLike) -> Any:
        def density(gap: np.ndarray, std: np.ndarray) -> np.ndarray:
            return np.exp(-((gap / std) ** 2) / 2) / (std * math.sqrt(2 * math.pi))

        return self._mix(x, density, np.zeros_like)

    def cdf(self, x: ArrayLike) -> Any:
        return np.minimum(self._mix(x, lambda gap, std: ndtr(gap / std), lambda gap: gap >= 0), 1)

    def sf(self, x: ArrayLike) -> Any:
        return np.minimum(self._mix(x, lambda gap, std: ndtr(-gap / std), lambda gap: gap < 0), 1)

    def sample(self, shape: int | tuple[int, ...] = (), *, rng: Any = None) -> Any:
        rng = np.random.default_rng(rng)
        std = np.sqrt(rng.choice(self.variances, shape, p=self.weights))
        return (std * rng.standard_normal(shape) + rng.choice(self.shifts, shape, p=self.shift_weights))[()]

    def rvs(self, size: int | tuple[int, ...] | None = None, random_state: Any = None) -> Any:
        return self.sample(() if size is None else size, rng=random_state)

    def _mix(
        self,
        x: ArrayLike,
        gaussian: Callable[[np.ndarray, np.ndarray], np.ndarray],
        point: Callable[[np.ndarray], np.ndarray],
    ) -> Any:
        x = np.asarray(x, dtype=float)
        spread = self.variances > 0
        std, weights, points = (
            np.sqrt(self.variances[spread]),
            self.weights[spread],
            self.weights[~spread].sum(),
        )
        values = []
        for part in np.array_split(x.ravel(), 1 + x.size * len(self.variances) * len(self.shifts) // 2**20):
            gap = part[:, None] - self.shifts
            with np.errstate(over="ignore"):
                values.append((gaussian(gap[..., None], std) @ weights + points * point(gap)) @ self.shift_weights)
        return np.concatenate(values).reshape(x.shape)[()]

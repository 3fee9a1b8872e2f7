"""Laws of variables that are never negative, as a few dozen weighted points that keep the far tail."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

#: The logarithm that stands for an exact zero. Unlike −inf, it survives arithmetic.
LOG_ZERO = -1e9
#: Bins are even within this many standard deviations of the logarithm, and then widen, out to these multiples of it.
_EVEN_WITHIN, _LEFT_REACH, _RIGHT_REACH = 3.0, 2.0, 30.0
_LEAST_MASS = 1e-250


class Atoms(NamedTuple):
    logs: np.ndarray
    masses: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, masses: np.ndarray) -> Atoms:
        return cls(np.log(values, out=np.full(values.shape, LOG_ZERO), where=values > 0), masses)

    @property
    def log_mean(self) -> float:
        top = self.logs.max()
        return float(top + math.log(self.masses @ np.exp(self.logs - top)))

    def relative(self) -> np.ndarray:
        """The values over their mean, held where their fourth powers stay in range."""
        return np.exp(np.minimum(self.logs - self.log_mean, 170))

    def times(self, other: Atoms) -> Atoms:
        """The product of independent variables."""
        return Atoms(np.add.outer(self.logs, other.logs).ravel(), np.outer(self.masses, other.masses).ravel())

    def mixed_with(self, other: Atoms, share: float) -> Atoms:
        """share · X + (1 − share) · Y, for independent X and Y."""
        logs = np.logaddexp.outer(self.logs + math.log(share), other.logs + math.log1p(-share))
        return Atoms(logs.ravel(), np.outer(self.masses, other.masses).ravel())

    def compressed(self, bins: int) -> Atoms:
        """Two points for each bin of the logarithm. The first three moments are kept, and with them the tail."""
        is_zero = self.logs < LOG_ZERO / 2
        kept = ~is_zero & (self.masses > _LEAST_MASS)
        zero_mass, logs, masses = self.masses[is_zero].sum(), self.logs[kept], self.masses[kept]
        if len(logs):
            logs, masses = _two_points_a_bin(logs, masses, _bin_numbers(logs, masses, bins))
        if zero_mass or not len(logs):
            logs, masses = np.append(logs, LOG_ZERO), np.append(masses, zero_mass or 1.0)
        return Atoms(logs, masses / masses.sum())


def _bin_numbers(logs: np.ndarray, masses: np.ndarray, bins: int) -> np.ndarray:
    """Counting only bins that are occupied."""
    gaps = logs - masses @ logs / masses.sum()
    std = math.sqrt(masses @ gaps**2 / masses.sum()) + 1e-150
    position = np.arcsinh(np.clip(gaps / (_EVEN_WITHIN * std), -_LEFT_REACH, _RIGHT_REACH))
    position -= position.min()
    numbers = (position * (bins / (position.max() * 1.001 + 1e-9))).astype(np.intp)
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def _two_points_a_bin(logs: np.ndarray, masses: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's two-point rule: at γ/2 ± √(1 + γ²/4) standard deviations from the mean, with γ the skewness."""
    mass = np.bincount(numbers, masses)
    top = np.full(len(mass), -np.inf)
    np.maximum.at(top, numbers, logs)
    values, shares = np.exp(logs - top[numbers]), masses / mass[numbers]
    mean = np.bincount(numbers, shares * values)
    gaps = values - mean[numbers]
    variance = np.maximum(np.bincount(numbers, weighted := shares * gaps * gaps), 1e-300)
    half = np.bincount(numbers, weighted * gaps) / (2 * variance)
    # The two distances multiply to the variance, which gives the smaller without cancellation.
    far = np.abs(half) + np.sqrt(half * half + variance)
    up, down = np.where(half > 0, far, variance / far), np.where(half > 0, variance / far, far)
    points = np.concatenate([np.maximum(mean - down, 1e-12 * mean), mean + up])
    return np.log(points) + np.tile(top, 2), np.concatenate([up, down]) * np.tile(mass / (up + down), 2)

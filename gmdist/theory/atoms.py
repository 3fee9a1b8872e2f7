"""Laws of variables that are never negative, as a few dozen weighted points that keep the far tail."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gmdist.runtime.jit import inline, kernel

#: The logarithm that stands for an exact zero. Unlike −inf, it survives arithmetic.
LOG_ZERO = -1e9
#: Bins are even within this many standard deviations of the logarithm, and then widen, out to these multiples of it.
_EVEN_WITHIN, _LEFT_REACH, _RIGHT_REACH = 3.0, 2.0, 30.0
_LEAST_MASS = 1e-250
_RARITY_STEP = 0.35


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
        return Atoms(*_compressed(self.logs, self.masses, _bin_numbers(self.logs, self.masses, bins), bins))

    def compressed_with_escapes(self, bins: int) -> Atoms:
        """The same, with bins cut finer where they span many decades of probability. See `rarities`."""
        numbers = _bin_numbers(self.logs, self.masses, bins)
        is_dropped, rarities = numbers == bins, self.rarities().astype(np.int64)
        finer = bins + int(rarities.max())
        return Atoms(*_compressed(self.logs, self.masses, np.where(is_dropped, finer, numbers + rarities), finer))

    def rarities(self) -> np.ndarray:
        """For each point, √(−2 log p), where p is the chance of a value as large, in steps that one bin may span.

        A wider bin would lose its largest values. Those may be the few networks that escape a collapse, and later
        carry the whole mean.
        """
        order, above = np.argsort(-self.logs), np.empty(len(self.logs))
        above[order] = np.clip(np.cumsum(self.masses[order]), 1e-300, 1)
        return np.sqrt(-2 * np.log(above)) / _RARITY_STEP

    def compressed_into(self, numbers: np.ndarray) -> Atoms:
        """The same for a law with no zeros, given each point's bin. They are numbered from 0."""
        bins = int(numbers.max()) + 1
        kept = self.masses > _LEAST_MASS
        return Atoms(*_compressed(self.logs[kept], self.masses[kept], numbers[kept], bins))


@kernel
def _compressed(logs: np.ndarray, masses: np.ndarray, numbers: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    # Within a bin, values are in units of its largest, so that none overflows.
    tops = np.full(bins + 1, LOG_ZERO)
    for i in range(len(logs)):
        tops[numbers[i]] = max(tops[numbers[i]], logs[i])
    values, sums = np.empty(len(logs)), np.zeros((bins + 1, 4))
    for i in range(len(logs)):
        values[i] = math.exp(logs[i] - tops[numbers[i]])
        sums[numbers[i], 0] += masses[i]
        sums[numbers[i], 1] += masses[i] * values[i]
    for i in range(len(logs)):
        own = numbers[i]
        gap = values[i] - sums[own, 1] / max(sums[own, 0], _LEAST_MASS)
        sums[own, 2] += masses[i] * gap**2
        sums[own, 3] += masses[i] * gap**3
    new_logs, new_masses, count = np.empty(2 * bins + 1), np.empty(2 * bins + 1), 0
    for own in range(bins):
        mass = sums[own, 0]
        if mass > 0:
            mean = sums[own, 1] / mass
            down, up = _two_point_rule(sums[own, 2] / mass, sums[own, 3] / mass)
            new_logs[count] = tops[own] + math.log(max(mean - down, 1e-12 * mean))
            new_logs[count + 1] = tops[own] + math.log(mean + up)
            new_masses[count] = mass * (up / (up + down))
            new_masses[count + 1] = mass * (down / (up + down))
            count += 2
    if sums[bins, 0] > _LEAST_MASS:
        new_logs[count], new_masses[count] = LOG_ZERO, sums[bins, 0]
        count += 1
    return new_logs[:count], new_masses[:count] / new_masses[:count].sum()


@kernel
def _bin_numbers(logs: np.ndarray, masses: np.ndarray, bins: int) -> np.ndarray:
    """Zeros, and points of no mass to speak of, get the number `bins`."""
    kept, total, centre, variance = np.empty(len(logs), np.bool_), 1e-300, 0.0, 0.0
    for i in range(len(logs)):
        kept[i] = logs[i] > LOG_ZERO / 2 and masses[i] > _LEAST_MASS
        if kept[i]:
            total, centre = total + masses[i], centre + masses[i] * logs[i]
    centre /= total
    for i in range(len(logs)):
        if kept[i]:
            variance += masses[i] * (logs[i] - centre) ** 2 / total
    unit, positions, low, high = _EVEN_WITHIN * math.sqrt(variance) + 1e-150, np.empty(len(logs)), math.inf, -math.inf
    for i in range(len(logs)):
        x = min(max((logs[i] - centre) / unit, -_LEFT_REACH), _RIGHT_REACH)
        positions[i] = x / math.sqrt(math.sqrt(1 + x * x))  # even near zero, and a square root far out
        if kept[i]:
            low, high = min(low, positions[i]), max(high, positions[i])
    numbers = np.empty(len(logs), np.int64)
    for i in range(len(logs)):
        number = int((positions[i] - low) * bins / (high - low + 1e-9))
        numbers[i] = min(max(number, 0), bins - 1) if kept[i] else bins
    return numbers


@inline
def _two_point_rule(variance: float, third_moment: float) -> tuple[float, float]:
    """How far below and above the mean Gauss's two points lie. The distances multiply to the variance."""
    variance = max(variance, 1e-300)
    half_difference = third_moment / (2 * variance)
    far = abs(half_difference) + math.sqrt(half_difference**2 + variance)
    return (variance / far, far) if half_difference > 0 else (far, variance / far)

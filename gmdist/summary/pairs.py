"""Pairs of inputs, at which the statistics of a kept kernel have their values. They are worked on many at a time.

An *entry* is one number of a kernel: a pair, or a pair in one hidden layer. Each pair is taken once, as a ≤ b.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gmdist.stats.correlations import correlation_ranges
from gmdist.stats.random_kernels import Columns, units_of
from gmdist.summary.declaration import Missing, PairSums
from gmdist.summary.subject import Subject

Total = TypeVar("Total")


def columns_of(own: np.ndarray, first: np.ndarray, second: np.ndarray, layers: int) -> Columns:
    """For draws over (sample, place, layer) that are flattened, from the places of each pair's K_ab, K_aa and K_bb."""
    return Columns(*(np.add.outer(places * layers, np.arange(layers)).ravel() for places in (own, first, second)))


@dataclass(frozen=True)
class KernelExtent:
    """What the first pass finds of a kept kernel. Each array is over (input, input2, layer), and true for a ≤ b."""

    total: np.ndarray
    #: The range of the correlation.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> KernelExtent:
        count, inputs = draws.shape[:2]
        x = np.require(draws, np.float64, ["C", "W"]).reshape(count, -1)
        layers, (a, b) = x.shape[1] // inputs**2, np.triu_indices(inputs)
        columns = columns_of(a * inputs + b, a * inputs + a, b * inputs + b, layers)
        low, high = np.zeros((2, x.shape[1]))
        low[columns.own], high[columns.own] = correlation_ranges(x, columns)
        with np.errstate(over="ignore", invalid="ignore"):
            return cls(*(each.reshape(inputs, inputs, layers) for each in (x.sum(axis=0), low, high)))

    def __add__(self, other: KernelExtent) -> KernelExtent:
        with np.errstate(over="ignore", invalid="ignore"):
            total = self.total + other.total
        return KernelExtent(total, np.minimum(self.low, other.low), np.maximum(self.high, other.high))


class PairPart(NamedTuple):
    """Some consecutive draws, to be added up."""

    #: Over (sample, column); see `Pairs.columns`.
    kernel: np.ndarray
    #: Of the first unit, over (sample, input); see `Pairs.places`.
    outputs: np.ndarray
    folds: np.ndarray


@dataclass(eq=False)
class Pairs:
    """Some entries of one kept kernel. Its arrays are over them: pair by pair, and in each pair layer by layer."""

    subject: Subject
    observable: str
    extent: KernelExtent
    #: The two inputs of each pair.
    a: np.ndarray
    b: np.ndarray
    #: A kernel that is not by layer counts as one layer.
    layers: slice
    totals: dict[PairSums[Any], Any] = field(default_factory=dict)
    #: For `once`.
    remembered: dict[object, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of draws."""
        return self.subject.count

    @cached_property
    def inputs(self) -> np.ndarray:
        """Those that are in some pair."""
        return np.union1d(self.a, self.b)

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the two inputs of each pair are among `inputs`."""
        return np.searchsorted(self.inputs, self.a), np.searchsorted(self.inputs, self.b)

    @property
    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of the kernel that are read: the diagonal at `inputs`, and then the pairs."""
        return np.r_[self.inputs, self.a], np.r_[self.inputs, self.b]

    @cached_property
    def columns(self) -> Columns:
        own = len(self.inputs) + np.arange(len(self.a))
        return columns_of(own, *self.places, self.layers.stop - self.layers.start)

    @cached_property
    def column_means(self) -> np.ndarray:
        """NaN where some draw is not finite."""
        means = self.extent.total[*self.read, self.layers].ravel() / self.count
        return np.where(np.isfinite(means), means, np.nan)

    @property
    def means(self) -> np.ndarray:
        return self.column_means[self.columns.own]

    @cached_property
    def units(self) -> np.ndarray:
        """√(E K_aa · E K_bb)."""
        return units_of(self.column_means, self.columns)

    @property
    def rounding(self) -> np.ndarray:
        """In those units."""
        by_layer = self.subject.rounding
        return np.tile(by_layer[self.layers] if self.observable == "layer_kernel" else by_layer[-1], len(self.a))

    @property
    def correlation_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._entries(self.extent.low), self._entries(self.extent.high)

    def wide(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | Missing:
        """K_ab, K_aa and K_bb at infinite width."""
        kernel = self.subject.wide_kernel(self.observable, diagonal=False)
        if isinstance(kernel, Missing):
            return kernel
        values = kernel[*self.read, self.layers].ravel()
        return values[self.columns.own], values[self.columns.first], values[self.columns.second]

    def total(self, sums: PairSums[Total]) -> Total:
        """Over all the draws. The statistic that asks must list these sums."""
        total: Total = self.totals[sums]
        return total

    def _entries(self, values: np.ndarray) -> np.ndarray:
        return values[self.a, self.b, self.layers].ravel()

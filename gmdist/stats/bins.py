"""Samples as a few moments in each narrow bin, by fold. That fixes every smooth function of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gmdist.runtime.jit import kernel
from gmdist.stats.jackknife import FOLDS
from gmdist.stats.moments import Extent

#: With 8 moments, and 8 bins to a bandwidth, a Gaussian kernel's mean is right to about 1e-13.
ORDER = 8
BINS_PER_BANDWIDTH = 8
INVERSE_FACTORIALS = 1 / np.cumprod([1.0, *range(1, ORDER)])
#: Bins within this distance of the centre are kept in a table; the rest are found by sorting.
CORE = 512


@intrinsic
def add_moments(_: Any, table: Any, row: Any, offset: Any, weight: Any) -> Any:
    """Add weight · offsetᵏ to one row of a contiguous table, as vectors. Numba would add the eight one by one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, word = ir.VectorType(ir.DoubleType(), ORDER), ir.IntType(32)

        def where_bit(bit: int, value: Any) -> Any:
            """A vector with `value` at each index k that has this bit, and 1 elsewhere. Every k has the bit 0."""
            ones = ir.Constant(vector, [1.0] * ORDER)
            picks = ir.Constant(ir.VectorType(word, ORDER), [0 if k & bit == bit else ORDER + k for k in range(ORDER)])
            return builder.shuffle_vector(builder.insert_element(ones, value, word(0)), ones, picks)

        # offsetᵏ is the product of those of offset, offset² and offset⁴ whose bits are in k.
        table_value, row_value, power, weight_value = args
        terms = where_bit(0, weight_value)
        for bit in (1, 2, 4):
            terms, power = builder.fmul(terms, where_bit(bit, power)), builder.fmul(power, power)
        rows = builder.bitcast(context.make_array(table)(context, builder, table_value).data, vector.as_pointer())
        at = builder.gep(rows, [row_value])
        builder.store(builder.fadd(builder.load(at, align=8), terms), at, align=8)

    return types.none(table, types.intp, types.float64, types.float64), generate


@kernel
def _fill(x: np.ndarray, centre: float, scale: float, folds: np.ndarray, low: float, table: np.ndarray) -> np.ndarray:
    """Add each sample to its bin, and return the indices of those outside the table."""
    outside, count = np.empty(len(x), np.int64), 0
    for i in range(len(x)):
        position = (x[i] - centre) * scale
        nearest = np.rint(position)
        if low <= nearest < low + len(table):
            add_moments(table, int(nearest - low) * FOLDS + folds[i], position - nearest, 1.0)
        else:
            outside[count] = i
            count += 1
    return outside[:count].copy()


@dataclass(frozen=True)
class Bins:
    """One entry for each occupied (bin, fold), sorted. Bin k is centred k widths from the centre."""

    positions: np.ndarray  # whole numbers, as floats, since an outlier may lie beyond any integer type
    folds: np.ndarray
    moments: np.ndarray  # Σ offsetᵏ over (entry, k), in widths

    @classmethod
    def of(cls, x: np.ndarray, centre: float, width: float, folds: np.ndarray, extent: Extent | None = None) -> Bins:
        """An `extent` spares a pass over the samples."""
        ends = (x.min(), x.max()) if extent is None else (extent.low, extent.high)
        low, high = np.clip(np.rint((np.array(ends) - centre) / width), -CORE, CORE)
        table = np.zeros((int(high - low) + 1, FOLDS, ORDER))
        outside = _fill(x, centre, 1 / width, folds, low, table)
        rows, columns = np.nonzero(table[:, :, 0])  # the moment of order 0 is the count
        core = cls(rows + low, columns, table[rows, columns])
        if not len(outside):
            return core
        positions = (x[outside] - centre) / width
        nearest = np.rint(positions)
        return core + cls(nearest, folds[outside], np.vander(positions - nearest, ORDER, increasing=True))

    def __add__(self, other: Bins) -> Bins:
        positions, folds = np.r_[self.positions, other.positions], np.r_[self.folds, other.folds]
        order = np.lexsort((folds, positions))
        positions, folds = positions[order], folds[order]
        firsts = np.flatnonzero(np.r_[True, (positions[1:] != positions[:-1]) | (folds[1:] != folds[:-1])])
        moments = np.add.reduceat(np.concatenate([self.moments, other.moments])[order], firsts)
        return Bins(positions[firsts], folds[firsts], moments)

    @cached_property
    def fold_counts(self) -> np.ndarray:
        return np.bincount(self.folds, self.moments[:, 0], FOLDS)

    def without_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """The occupied bins, and the moments of each."""
        firsts = np.flatnonzero(np.r_[True, np.diff(self.positions) != 0])
        return self.positions[firsts], np.add.reduceat(self.moments, firsts)

    @cached_property
    def _core_table(self) -> tuple[np.ndarray, np.ndarray]:
        core = np.abs(self.positions) <= CORE
        positions, rows = np.unique(self.positions[core], return_inverse=True)
        table = np.zeros((FOLDS, ORDER, len(positions)))
        table[self.folds[core], :, rows] = self.moments[core]
        return positions, table.reshape(FOLDS * ORDER, -1)

    def core_transform(self, t: np.ndarray) -> np.ndarray:
        """Σ exp(i t x) over the samples in the core, as (fold, t), with x in widths."""
        positions, table = self._core_table
        phases = np.exp(1j * np.outer(positions, t))
        by_order = (table @ phases.view(float)).view(complex).reshape(FOLDS, ORDER, -1)
        return np.einsum("bkt,kt->bt", by_order, taylor_terms(t))

    def histogram(self, edges: np.ndarray) -> np.ndarray:
        """Counts between edges, which must lie halfway between bins."""
        return np.bincount(np.searchsorted(edges, self.positions) - 1, self.moments[:, 0], len(edges) - 1)


def taylor_terms(t: np.ndarray) -> np.ndarray:
    """(i t)ᵏ / k! over (k, t)."""
    return np.vander(1j * t, ORDER, increasing=True).T * INVERSE_FACTORIALS[:, None]

"""Pairs of positions along one axis, and how convolutions and pools read them.

A kernel has an entry for each position p of one input and q of the other. Along an axis, the pairs with the same
offset q − p form a diagonal, and gmdist holds only the diagonals that matter. An image has two such axes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

#: In a table of taps, one that falls on zero padding.
PADDING = -1


@dataclass(frozen=True)
class Pairs:
    """Whole diagonals, one after another in the order of `offsets`."""

    length: int
    offsets: tuple[int, ...]

    @classmethod
    def every(cls, length: int) -> "Pairs":
        return cls(length, tuple(range(1 - length, length)))

    def __len__(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def counts(self) -> np.ndarray:
        """Of the pairs on each diagonal."""
        return self.length - np.abs(np.array(self.offsets, np.int32))

    @property
    def equal_positions(self) -> slice:
        """Where the diagonal of offset 0 lies among these."""
        start = int(self._starts()[self.offsets.index(0)])
        return slice(start, start + self.length)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """p and q of each pair."""
        offsets = np.repeat(np.array(self.offsets, np.int32), self.counts)
        along = np.arange(len(self), dtype=np.int32) - np.repeat(self._starts(), self.counts)
        return along + np.maximum(-offsets, 0), along + np.maximum(offsets, 0)

    def index(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Where each pair lies among these."""
        start_of = np.zeros(2 * self.length, np.int32)  # a negative offset counts from the end
        start_of[list(self.offsets)] = self._starts()
        return start_of[q - p] + np.minimum(p, q)

    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts, dtype=np.int32) - self.counts


@dataclass(frozen=True)
class Slide:
    """A filter: the new pair (P, Q) is the mean over its taps t of (stride · P + t, stride · Q + t).

    Different taps have independent weights, so they add no cross terms. That keeps diagonals apart.
    """

    length: int
    size: int = 1
    stride: int = 1
    margins: tuple[int, int] = (0, 0)
    wraps: bool = False

    @property
    def new_length(self) -> int:
        return (self.length + sum(self.margins) - self.size) // self.stride + 1

    @property
    def taps(self) -> int:
        return self.size

    def offsets_read(self, offset: int) -> list[int]:
        offset *= self.stride
        candidates = [offset % self.length, offset % self.length - self.length] if self.wraps else [offset]
        return [each for each in candidates if abs(each) < self.length]

    def table(self, new: Pairs, old: Pairs) -> np.ndarray:
        """Over (new pair, tap): the index of the old pair that is read, or PADDING."""
        taps = np.arange(self.size, dtype=np.int32) - self.margins[0]
        p, q = (self.stride * each[:, None] + taps for each in new.positions())
        is_inside = self.wraps | ((np.minimum(p, q) >= 0) & (np.maximum(p, q) < self.length))
        return np.where(is_inside, old.index(p % self.length, q % self.length), PADDING)


@dataclass(frozen=True)
class Pool:
    """A mean over windows: the new pair (P, Q) is the mean of every pair between window P and window Q."""

    length: int
    size: int

    @property
    def new_length(self) -> int:
        return self.length // self.size

    @property
    def taps(self) -> int:
        return self.size**2

    def offsets_read(self, offset: int) -> list[int]:
        return list(range(self.size * (offset - 1) + 1, self.size * (offset + 1)))

    def table(self, new: Pairs, old: Pairs) -> np.ndarray:
        """Over (new pair, tap): the index of the old pair that is read."""
        p, q = (self.size * each[:, None] + np.arange(self.size, dtype=np.int32) for each in new.positions())
        return old.index(p[:, :, None], q[:, None, :]).reshape(len(new), -1)


AxisMap = Slide | Pool

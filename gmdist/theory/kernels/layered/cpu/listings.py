"""The tables of whole numbers that tell each instruction where its pairs are. `instructions.py` has their form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmdist.theory.kernels.layered.axes import PADDING, Pairs, Pool, Slide
from gmdist.theory.kernels.layered.cpu.classes import Classes


@dataclass(frozen=True)
class Line:
    """A value's pairs along one axis, class after class."""

    length: int
    classes: Classes

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.length, tuple(offset for each in self.classes for offset in each))

    @cached_property
    def counts(self) -> np.ndarray:
        """Of the pairs in each class."""
        return np.array([sum(self.length - abs(offset) for offset in each) for each in self.classes])

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts


@dataclass(frozen=True)
class Addresses:
    """One axis's part of the address of a pair in a store: by its place among `held`, or with none by p and q."""

    held: Pairs | None
    stride: int
    q_stride: int = 0

    def of(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return p * self.stride + q * self.q_stride if self.held is None else self.held.index(p, q) * self.stride


class Listings:
    """Each method gives where a listing starts in `joined()`. One that is asked for again is shared."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._length = 0
        self._known: dict[object, tuple[int, ...]] = {}

    def joined(self) -> np.ndarray:
        return np.concatenate(self._parts, dtype=np.int32)

    def _add(self, rows: np.ndarray, counts: np.ndarray) -> int:
        start = self._length
        begins = start + 2 * len(counts) + (np.cumsum(counts) - counts) * (rows.size // len(rows))
        self._parts += [np.column_stack([begins, counts]).ravel(), rows.ravel()]
        self._length += 2 * len(counts) + rows.size
        return start

    def positions(self, line: Line, stride: int) -> int:
        if (key := (line, stride)) not in self._known:
            self._known[key] = (self._add(np.column_stack(line.pairs.positions()) * stride, line.counts),)
        return self._known[key][0]

    def addresses(self, line: Line, addresses: Addresses) -> int:
        if (key := (line, addresses)) not in self._known:
            self._known[key] = (self._add(addresses.of(*line.pairs.positions()), line.counts),)
        return self._known[key][0]

    def slide(self, slide: Slide, new: Line, old: Line) -> tuple[int, ...]:
        """The listing of its taps, and their number."""
        if (key := (slide, new, old)) not in self._known:
            table = slide.table(new.pairs, old.pairs)
            within_class = table - np.repeat(old.starts.astype(np.int32), new.counts)[:, None]
            rows = np.full((len(table), _in_threes(slide.size)), PADDING, np.int32)
            np.copyto(rows[:, : slide.size], within_class, where=table != PADDING)
            self._known[key] = self._add(rows, new.counts), rows.shape[1]
        return self._known[key]

    def pool(self, pool: Pool, new: Pairs, old: Line, addresses: Addresses) -> tuple[int, ...]:
        """A class holds only part of each window's pairs, so it gives partial sums, which are added in a store.

        Returns the listing of their taps, the number of those, and the listing of their addresses.
        """
        if (key := (pool, new, old, addresses)) in self._known:
            return self._known[key]
        read = pool.table(new, old.pairs).ravel()
        class_of = np.repeat(np.arange(len(old.counts), dtype=np.int32), old.counts)
        order = np.argsort(class_of[read], kind="stable")
        read, window = read[order], order // pool.taps
        classes = class_of[read]
        is_first = np.r_[True, (np.diff(classes) != 0) | (np.diff(window) != 0)]
        firsts, partial_sum = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        tap = np.arange(len(read)) - firsts[partial_sum]
        rows = np.full((len(firsts), _in_threes(tap.max() + 1)), PADDING, np.int32)
        rows[partial_sum, tap] = read - old.starts[classes]
        counts = np.bincount(classes[firsts], minlength=len(old.counts))
        places = addresses.of(*new.positions())[window[firsts]]
        self._known[key] = self._add(rows, counts), rows.shape[1], self._add(places, counts)
        return self._known[key]


def _in_threes(count: int) -> int:
    return -(-int(count) // 3) * 3

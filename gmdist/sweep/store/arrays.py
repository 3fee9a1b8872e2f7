"""The arrays of draws in a store, and how a cell with fewer layers or outputs lies in them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gmdist.sampling.modules.layer_table import Labels, merged_order


class ArraySpec(NamedTuple):
    """What is stored of each sample. A store has room for the largest that any cell needs."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    long_name: str
    #: If its entries have names, a cell's values lie at those. Otherwise they lie in the first corner.
    labels: Labels = ()

    def with_room_for(self, other: ArraySpec) -> ArraySpec:
        if not self.labels:
            return max(self, other)
        labels = tuple(map(merged_order, self.labels, other.labels))
        return self._replace(shape=tuple(map(len, labels)), labels=labels)

    def padded(self, values: np.ndarray, labels: Labels = ()) -> np.ndarray:
        """A cell's values over (sample, ...) in this shape, with NaN for the layers or units that it lacks."""
        if values.shape[1:] == self.shape and labels == self.labels:
            return values
        result = np.full((len(values), *self.shape), np.nan)
        result[self._place_of(values.shape[1:], labels)] = values
        return result

    def unpadded(self, stored: np.ndarray, own: ArraySpec) -> np.ndarray:
        """The reverse, given the cell's own spec."""
        return stored[self._place_of(own.shape, own.labels)]

    def _place_of(self, shape: tuple[int, ...], labels: Labels) -> tuple[Any, ...]:
        if labels == self.labels:
            return slice(None), *map(slice, shape), *[0] * (len(self.shape) - len(shape))
        places = ([every.index(name) for name in own] for every, own in zip(self.labels, labels, strict=True))
        return slice(None), *np.ix_(*places)

"""The arrays of draws in a store, and how a cell with fewer layers or outputs lies in them."""

from typing import Any, NamedTuple

import numpy as np


class ArraySpec(NamedTuple):
    """What is stored of each sample. A store has room for the largest that any cell needs."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    long_name: str

    def padded(self, values: np.ndarray) -> np.ndarray:
        """A cell's values over (sample, ...) in this shape, with NaN for the layers or units that it lacks."""
        if values.shape[1:] == self.shape:
            return values
        result = np.full((len(values), *self.shape), np.nan)
        result[_corner(values.shape[1:], len(self.shape))] = values
        return result

    def unpadded(self, stored: np.ndarray) -> np.ndarray:
        """The reverse, given the cell's own spec."""
        return stored[_corner(self.shape, stored.ndim - 1)]


def _corner(shape: tuple[int, ...], dimensions: int) -> tuple[Any, ...]:
    return slice(None), *map(slice, shape), *[0] * (dimensions - len(shape))

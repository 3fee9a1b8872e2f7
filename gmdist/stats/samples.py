"""Users' samples, of any array type, read in float64 pieces."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from gmdist.errors import GmdistError
from gmdist.stats.moments import Extent
from gmdist.stats.reduction import PIECE, add

MAX_DIMENSIONS = 4096


class Samples:
    def __init__(self, name: str, values: Any) -> None:
        self.name = name
        if hasattr(values, "detach"):  # torch
            values = values.detach().cpu()
            values = (values.float() if values.element_size() < 4 else values).numpy()
        elif hasattr(values, "dims") and hasattr(values, "data"):  # xarray, whose data may be lazy
            values = (values.transpose("sample", ...) if "sample" in values.dims else values).data
        if not hasattr(values, "chunks"):
            values = self._in_memory(values)
        if values.dtype.kind not in "biuf":
            raise GmdistError(f"{name}: must hold real numbers, not {values.dtype}")
        if values.ndim not in (1, 2) or 0 in values.shape or not values.shape[0] >= 2:
            raise GmdistError(f"{name}: must have shape (n,) or (n, m), with at least 2 samples; got {values.shape}")
        self._values = values
        self.count = int(values.shape[0])
        self.dimensions = 1 if values.ndim == 1 else int(values.shape[1])
        if self.dimensions > MAX_DIMENSIONS:
            raise GmdistError(
                f"{name}: has {self.dimensions:,} columns, past the limit of {MAX_DIMENSIONS:,}; rows are samples"
            )

    def _in_memory(self, values: Any) -> np.ndarray:
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(float), np.nan)
        try:
            array = np.asarray(values)
        except ValueError:
            raise GmdistError(f"{self.name}: its rows have different lengths; give shape (n,) or (n, m)") from None
        if array.dtype.kind not in "OUS":
            return array
        numbers = np.empty(array.shape)
        for index, value in np.ndenumerate(array):
            try:
                numbers[index] = float(value)
            except (TypeError, ValueError):
                self._refuse(index, repr(str(value)))
        return numbers

    def pieces(self) -> Iterator[tuple[np.ndarray, int]]:
        """Arrays of shape (rows, m), each with the index of its first row."""
        step = max(PIECE // self.dimensions, 1)
        for start in range(0, self.count, step):
            piece = np.require(np.asarray(self._values[start : start + step]), np.float64, ["C", "W", "A"])
            yield piece.reshape(-1, self.dimensions), start

    def require_finite(self) -> None:
        if not all(np.isfinite(piece).all() for piece, _ in self.pieces()):
            self.raise_not_finite()

    def extent(self) -> Extent:
        """Of one-dimensional samples, which it checks."""
        extent: Extent = functools.reduce(add, (Extent.of(piece[:, 0]) for piece, _ in self.pieces()))
        if not extent.finite:
            self.raise_not_finite()
        return extent

    def subsample(self, size: int) -> np.ndarray:
        """Rows at random, but the same ones each time."""
        rows = np.sort(np.random.default_rng(self.count).choice(self.count, min(size, self.count), replace=False))
        return np.asarray(self._values[rows], np.float64).reshape(len(rows), -1)

    def raise_not_finite(self) -> NoReturn:
        for piece, start in self.pieces():
            for row, column in np.argwhere(~np.isfinite(piece))[:1]:
                self._refuse((start + row, column)[: self._values.ndim], str(piece[row, column]))
        raise GmdistError(f"{self.name}: its range is too large for float64; rescale it")

    def _refuse(self, index: tuple[int, ...], value: str) -> NoReturn:
        where = ", ".join(map(str, index))
        raise GmdistError(f"{self.name}[{where}] is {value}; every sample must be a finite number")


def as_samples(name: str, values: Any) -> Samples:
    return values if isinstance(values, Samples) else Samples(name, values)

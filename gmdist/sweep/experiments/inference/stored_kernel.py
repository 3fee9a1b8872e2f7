"""A kernel that reads its values from a store's tiles. The posterior cannot tell it from one that computes them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmdist.inference.tile_algebra import to_device
from gmdist.sweep.experiments.inference.tile_keeper import KINDS_OF, TileKeeper


class StoredKernel:
    """It knows an input by its contents, so the model is free to reorder rows or to drop copies."""

    def __init__(self, keeper: TileKeeper, size: int, inputs: Iterable[np.ndarray], places: np.ndarray) -> None:
        """`places` has each input's place in the line. Training rows come first, so that a copy of one is that one."""
        self._keeper, self._size = keeper, size
        self.network, self.kind, self.dtype = keeper.kernel.network, keeper.kernel.kind, keeper.kernel.dtype
        self._places: dict[bytes, int] = {}
        for row, place in zip(inputs, places.tolist(), strict=True):
            self._places.setdefault(_fingerprint(row), place)

    def seconds_per_pair(self, shape: tuple[int, ...]) -> float:
        """Reading is so cheap that the posterior need keep no tiles of its own."""
        return 0.0

    def points(self, x: np.ndarray, partners: int = 0) -> StoredPoints:
        places = np.array([self._places[_fingerprint(row)] for row in x])
        bands = list(_bands(self._keeper, places))
        variances = np.empty((len(KINDS_OF[self.kind]), len(x)))
        first_tiles = self._keeper.read([(band, 0) for band, _, _ in bands], self._size, "cpu", 1)
        for (_, own, within), tiles in zip(bands, first_tiles, strict=True):
            variances[:, own] = [tile.variances[within] for tile in tiles]
        return StoredPoints(self._keeper, self._size, places, variances)


@dataclass(frozen=True)
class StoredPoints:
    keeper: TileKeeper
    size: int
    places: np.ndarray
    variances: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> StoredPoints:
        return StoredPoints(self.keeper, self.size, self.places[rows], self.variances[:, rows])

    @property
    def variance(self) -> np.ndarray:
        return np.asarray(self.variances[-1])

    def tile(self, columns: StoredPoints | None, device: str = "cpu", threads: int = 1) -> Any:
        return to_device(self._gathered(columns or self, device, threads)[-1], device)

    def tiles(self, columns: StoredPoints | None, device: str = "cpu", threads: int = 1) -> Any:
        return to_device(self._gathered(columns or self, device, threads), device)

    def _gathered(self, columns: StoredPoints, device: str, threads: int) -> np.ndarray:
        """A tile above the diagonal is the transpose of one below it."""
        out = np.empty((len(self.variances), len(self), len(columns)))
        across = list(_bands(self.keeper, columns.places))
        for row, own_rows, rows_within in _bands(self.keeper, self.places):
            places = [(max(row, column), min(row, column)) for column, _, _ in across]
            found = self.keeper.read(places, self.size, device, threads)
            for (column, own_columns, columns_within), tiles in zip(across, found, strict=True):
                for of_kind, tile in zip(out, tiles, strict=True):
                    values = tile.values if row >= column else tile.values.T
                    of_kind[np.ix_(own_rows, own_columns)] = values[np.ix_(rows_within, columns_within)]
        return out


def _fingerprint(row: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(row, np.float64).data).digest()


def _bands(keeper: TileKeeper, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each row of tiles that some of these places lie in: its number, which of them do, and where within it."""
    edges = keeper.grid.edges
    numbers = np.searchsorted(edges, places, side="right") - 1
    for number in np.unique(numbers).tolist():
        own = np.flatnonzero(numbers == number)
        yield number, own, places[own] - edges[number]

"""One costly kernel, between the store and the kernel's engine. Whatever of a tile the store has is not computed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gmdist.inference.tile_algebra import to_host
from gmdist.sweep.store.tile_grid import TileGrid, TilePlace
from gmdist.sweep.store.tiles import KeptKernels, Matrix, Tile
from gmdist.theory.kernels.kernel import Kernel, Points

#: What one pass of the engine gives, in its order.
KINDS_OF = {"nngp": ("nngp",), "ntk": ("nngp", "ntk")}
_log = logging.getLogger("gmdist")


@dataclass(frozen=True)
class TileKeeper:
    kept: KeptKernels
    name: str
    order: int
    kernel: Kernel
    #: The inputs at some rows of the line, in the shape that the kernel takes.
    inputs: Callable[[range], np.ndarray]
    #: Raises if the user's own code no longer gives what it gave when the run began.
    check_code: Callable[[], object]

    @property
    def grid(self) -> TileGrid:
        return self.kept.grids[self.name]

    def _matrix(self, kind: str) -> Matrix:
        return Matrix(self.name, self.grid.side, kind, self.order)

    def read(self, places: list[TilePlace], size: int, device: str, threads: int) -> list[list[Tile]]:
        """Each of these tiles, in each of the kernel's kinds. One that proves damaged is computed again."""
        kind, tiles = self.kernel.kind, self.kept.tiles
        found = tiles.objects.each(lambda at: [tiles.read(self._matrix(each), at) for each in KINDS_OF[kind]], places)
        result = []
        for place, of_kinds in zip(places, found, strict=True):
            whole = [tile for tile in of_kinds if tile is not None and _covers(tile, *self.grid.ranges(place, size))]
            if len(whole) < len(of_kinds):
                tiles.objects.require_permit()
                _log.warning("%s is damaged, and is being computed again", self._matrix(kind).key(place))
                whole = self.keep(kind, place, size, device, threads)
            result.append(whole)
        return result

    def keep(self, kind: str, place: TilePlace, size: int, device: str, threads: int) -> list[Tile]:
        """Give the store this tile, in each kind that a pass of this one gives, for at least this training size."""
        rows, columns = self.grid.ranges(place, size)
        matrices, reused = [self._matrix(each) for each in KINDS_OF[kind]], self.kept.reused
        own = [self.kept.tiles.read(matrix, place) or _EMPTY for matrix in matrices]
        best = [
            max(tile, (reused and reused.read(matrix, place)) or _EMPTY, key=lambda each: each.values.size)
            for matrix, tile in zip(matrices, own, strict=True)
        ]
        if not _covers(best[-1], rows, columns):
            kernel = replace(self.kernel, kind=kind)
            computed = self._grown(kernel, best, rows, columns, device, threads)
            self.check_code()
            best = [old if _covers(old, rows, columns) else new for old, new in zip(best, computed, strict=True)]
        elif not _covers(best[0], rows, columns):  # only the NNGP is lacking, which costs less by itself
            own[0] = best[0] = self.keep("nngp", place, size, device, threads)[0]
        for matrix, there, tile in zip(matrices, own, best, strict=True):
            if not _covers(there, rows, columns):
                self.kept.tiles.write(matrix, place, tile)
        return best

    def _grown(
        self, kernel: Kernel, known: list[Tile], rows: range, columns: range, device: str, threads: int
    ) -> list[Tile]:
        """Where a smaller training size ended, a tile has its top left corner already."""
        height, width = min(tile.values.shape for tile in known)
        values = np.empty((len(known), len(rows), len(columns)))
        values[:, :height, :width] = [tile.values[:height, :width] for tile in known]
        down = kernel.points(self.inputs(rows))

        def between(some: Points, others: Points | None) -> np.ndarray:
            return to_host(some.tiles(others, device, threads))

        if rows == columns:
            values[:, height:, height:] = between(down[height:], None)
            if height:
                values[:, height:, :height] = between(down[height:], down[:height])
                values[:, :height, height:] = values[:, height:, :height].swapaxes(1, 2)
        else:
            across = kernel.points(self.inputs(columns))
            if height < len(rows):
                values[:, height:] = between(down[height:], across)
            if 0 < width < len(columns):
                values[:, :height, width:] = between(down[:height], across[width:])
        return [Tile(*each) for each in zip(values, down.variances, strict=True)]


_EMPTY = Tile(np.empty((0, 0)), np.empty(0))


def _covers(tile: Tile, rows: range, columns: range) -> bool:
    return tile.values.shape[0] >= len(rows) and tile.values.shape[1] >= len(columns)

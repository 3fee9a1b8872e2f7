"""Which tiles of costly kernels a run has to compute before it can draw its cells."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gmdist.sweep.batching import batches, task_seconds
from gmdist.sweep.experiments.base import CostlyKernel
from gmdist.sweep.store.tile_grid import TileGrid, TilePlace, pairs_in
from gmdist.sweep.store.tiles import Listing, Manifest, Matrix, Tiles, tile_bytes

#: A tile takes at most about this long, since a kill loses it. Its inputs' own variances cost 2 / side of its time.
_TILE_SECONDS, _LEAST_SIDE, _MOST_SIDE = 8.0, 32, 512
#: To read or write one.
_FILE_SECONDS = 1e-3


class Found(NamedTuple):
    """The tiles of one kernel in the run's store, and in the one that it reuses."""

    grid: TileGrid
    own: Listing
    reused: Listing
    #: Whether the last run that needed it took it on the whole pool.
    on_whole_pool: bool


def find_tiles(kernels: Iterable[CostlyKernel], tiles: Tiles, reused: Tiles | None) -> dict[str, Found]:
    """By the kernel's name. A kernel keeps the side that it was begun with, whatever is now thought of its cost."""
    found = {}
    for name, kernel in {each.name: each for each in kernels}.items():
        manifest = tiles.manifest(name) or (reused.manifest(name) if reused else None)
        side = manifest.grid.side if manifest else _fresh_side(kernel.seconds_per_pair["nngp"])
        grid = TileGrid(side, kernel.pool - kernel.validation_size, kernel.pool, kernel.pool + kernel.test_size)
        on_whole_pool = manifest is not None and kernel.pool in manifest.sizes.values()
        listings = tiles.listing(name, side), reused.listing(name, side) if reused else Listing()
        found[name] = Found(grid, *listings, on_whole_pool)
    return found


def _fresh_side(seconds_per_pair: float) -> int:
    side = 2 ** math.floor(math.log2(_TILE_SECONDS / seconds_per_pair) / 2)
    return int(np.clip(side, _LEAST_SIDE, _MOST_SIDE))


class TileTask(NamedTuple):
    #: A cell that has this kernel.
    cell: int
    order: int
    place: TilePlace
    #: For each kind, the training size that the tile must serve. The NTK is first, since it gives the NNGP free.
    sizes: dict[str, int]


@dataclass(frozen=True)
class Work:
    """On one kernel with its rows in one order. Arrays are over the places of its tiles."""

    cell: int
    kernel: CostlyKernel
    grid: TileGrid
    order: int
    sizes: dict[str, int]
    #: The pairs of inputs that the cells need, and those of them that have to be computed.
    pairs_wanted: np.ndarray
    pairs: np.ndarray
    #: On one core. Zero for a tile that the store has.
    seconds: np.ndarray
    bytes_to_write: int

    @classmethod
    def of(cls, cell: int, kernel: CostlyKernel, found: Found, order: int, sizes: Mapping[str, int]) -> Work:
        grid, sizes = found.grid, {kind: sizes[kind] for kind in ("ntk", "nngp") if kind in sizes}
        largest = grid.entries(sizes["nngp"])
        pairs, seconds, bytes_to_write = np.zeros_like(largest), np.zeros(largest.shape), 0
        made_with_ntk = np.zeros_like(largest)
        for kind, size in sizes.items():
            matrix, wanted = Matrix(kernel.name, grid.side, kind, order), grid.entries(size)
            wanted = np.pad(wanted, [(0, 0), (0, largest.shape[1] - wanted.shape[1])])
            own, reused = (each.entries(matrix, largest.shape) for each in (found.own, found.reused))
            known = np.maximum(np.maximum(own, reused), made_with_ntk)
            new = np.maximum(pairs_in(wanted) - pairs_in(known), 0)
            made_with_ntk = np.where(new > 0, wanted, 0)
            pairs += new
            seconds += new * kernel.seconds_per_pair[kind] + (own < wanted) * _FILE_SECONDS
            bytes_to_write += tile_bytes(grid.side, 0) * int((own < wanted).sum()) + 8 * int(wanted[own < wanted].sum())
        return cls(cell, kernel, grid, order, sizes, pairs_in(largest), pairs, seconds, bytes_to_write)


class Share(NamedTuple):
    tiles: int
    seconds: float


class Demand(NamedTuple):
    """The repeats of a cell that are to be drawn."""

    cell: int
    kernel: CostlyKernel
    repeats: list[int]


@dataclass(frozen=True)
class KernelPlan:
    works: list[Work] = field(default_factory=list)
    on_whole_pool: frozenset[str] = frozenset()
    #: The cells whose kernels are computed on GPUs.
    gpu_cells: frozenset[int] = frozenset()

    @classmethod
    def of(cls, demands: Iterable[Demand], found: Mapping[str, Found], gpu_cells: frozenset[int]) -> KernelPlan:
        """Repeats that draw most of the pool have many pairs in common. Then the pool's own kernel costs less."""
        by_name = defaultdict(list)
        for demand in demands:
            by_name[demand.kernel.name].append(demand)
        # A kernel that no draw is missing is still read if a chunk proves damaged.
        works, on_whole_pool = [], {name for name in found.keys() - by_name.keys() if found[name].on_whole_pool}
        for name, of_one_kernel in sorted(by_name.items()):
            chosen = _works(of_one_kernel, found[name], on_whole_pool=False)
            if _whole_pool_may_pay(of_one_kernel[0].kernel, found[name], chosen):
                shared = _works(of_one_kernel, found[name], on_whole_pool=True)
                if _seconds(shared) < _seconds(chosen):
                    chosen = shared
                    on_whole_pool.add(name)
            works += chosen
        return cls(works, frozenset(on_whole_pool), gpu_cells)

    def _on(self, *, gpus: bool) -> list[Work]:
        return [work for work in self.works if (work.cell in self.gpu_cells) == gpus]

    @property
    def tiles(self) -> int:
        """How many are to be computed, grown or copied."""
        return sum(int(np.count_nonzero(work.seconds)) for work in self.works)

    @property
    def pairs(self) -> int:
        return sum(int(work.pairs.sum()) for work in self.works)

    @property
    def pairs_wanted(self) -> int:
        return sum(int(work.pairs_wanted.sum()) for work in self.works)

    @property
    def bytes_to_write(self) -> int:
        return sum(work.bytes_to_write for work in self.works)

    @property
    def seconds(self) -> float:
        """A rough cost of them all on one core."""
        return _seconds(self.works)

    @property
    def gpu_seconds(self) -> float:
        """The part of that which is for GPUs. No card has been measured, so one counts as a core."""
        return _seconds(self._on(gpus=True))

    def manifests(self) -> dict[str, Manifest]:
        manifests: dict[str, Manifest] = {}
        for work in self.works:
            name = work.kernel.name
            sizes = manifests.setdefault(name, Manifest(work.kernel.description, work.grid, {})).sizes
            sizes |= {Matrix(name, work.grid.side, kind, work.order): size for kind, size in work.sizes.items()}
        return manifests

    def share_of(self, shard: tuple[int, int]) -> Share:
        costs = [work.seconds[tuple(places.T)] for work, places in self._tiles_of(shard)]
        return Share(sum(map(len, costs)), float(sum(each.sum() for each in costs)))

    def _tiles_of(self, shard: tuple[int, int]) -> Iterator[tuple[Work, np.ndarray]]:
        """The places that each work has left. Shards are dealt every tile in turn, there or not, so that all agree."""
        dealt = 0
        for work in self.works:
            places = np.argwhere(work.pairs_wanted)
            own = places[(shard[0] - dealt) % shard[1] :: shard[1]]
            yield work, own[work.seconds[tuple(own.T)] > 0]
            dealt += len(places)

    def tasks(
        self, threads: int, shard: tuple[int, int] = (0, 1), *, on_gpus: bool = False
    ) -> Iterator[tuple[list[TileTask], list[float]]]:
        """Those for the cores, or those for the GPUs, each with the costs of its tiles."""

        def tiles() -> Iterator[tuple[tuple[TileTask, float], float]]:
            for work, places in self._tiles_of(shard):
                if (work.cell in self.gpu_cells) == on_gpus:
                    for row, column in places.tolist():
                        seconds = float(work.seconds[row, column])
                        yield (TileTask(work.cell, work.order, (row, column), work.sizes), seconds), seconds

        for batch, _ in batches(tiles(), task_seconds(_seconds(self._on(gpus=on_gpus)), threads)):
            yield [task for task, _ in batch], [seconds for _, seconds in batch]


def _seconds(works: Iterable[Work]) -> float:
    return float(sum(work.seconds.sum() for work in works))


def _whole_pool_may_pay(kernel: CostlyKernel, found: Found, by_repeat: list[Work]) -> bool:
    """A quick look, since the tiles of a large pool are too many to list in vain."""
    if not kernel.differs_by_repeat or kernel.depends_on_subset:
        return False
    known = sum(sum(tiles.values()) for listing in (found.own, found.reused) for tiles in listing.values())
    return (kernel.pool**2 / 2 - known) * kernel.seconds_per_pair["nngp"] < _seconds(by_repeat)


def _works(demands: list[Demand], found: Found, *, on_whole_pool: bool) -> list[Work]:
    sizes: dict[int, dict[str, int]] = defaultdict(dict)
    for demand in demands:
        for repeat in demand.repeats:
            order, size = demand.kernel.order_and_size(repeat, on_whole_pool=on_whole_pool)
            for kind in {"nngp", demand.kernel.kind}:  # the variance of an NTK's ensemble takes both
                sizes[order][kind] = max(size, sizes[order].get(kind, 0))
    # A cell of the NTK can give both kinds.
    cell, kernel, _ = max(demands, key=lambda demand: demand.kernel.kind == "ntk")
    return [Work.of(cell, kernel, found, order, sizes[order]) for order in sorted(sizes)]

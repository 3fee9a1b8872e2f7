"""What a run has left to do, and its division into tasks of about equal cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from gmdist.errors import GmdistError
from gmdist.sweep.chunk_length import fresh_length
from gmdist.sweep.experiment import Needs
from gmdist.sweep.growth import checked_against, grown
from gmdist.sweep.request import Request
from gmdist.sweep.store.inventory import MAX_CHUNKS, Inventory, take_inventory
from gmdist.sweep.store.layout import Layout
from gmdist.sweep.store.store import Store

Item = TypeVar("Item")

_FILE_SECONDS, _BYTE_SECONDS, _DISK_BLOCK = 2e-4, 1.5e-9, 4096
_REDUCE_CELL_SECONDS, _REDUCE_VALUE_SECONDS = 5e-3, 2e-8
# Long enough to hide Dask's few milliseconds, short enough that little is lost with a worker.
_TASK_SECONDS = (0.1, 2.0)
_TASKS_PER_THREAD = 32
#: On a large cluster tasks are made longer, so that the scheduler sees no more than this many.
_TASKS_PER_SECOND = 50
#: How many cores a GPU is taken to be worth. It is a guess, and only sizes tasks.
_GPU_SPEED = 100
#: Chunks take another length only to save half of their number or of the time, and this much besides.
_NOTABLE_CHUNKS, _NOTABLE_SECONDS = 100, 10.0


class Run(NamedTuple):
    """Consecutive chunks of one cell."""

    cell: int
    chunks: range
    #: Draws of these chunks that the store already has, in chunks of an earlier length.
    carried: tuple[range, ...] = ()


@dataclass(frozen=True)
class Plan:
    request: Request
    #: The store as it was read; None if there is none yet.
    old: Layout | None
    found: Inventory
    #: What the store is to become, and the chunks that it will then have already.
    layout: Layout
    inventory: Inventory
    #: Of each cell that has draws, or is to have them.
    needs: dict[int, Needs]

    @cached_property
    def cells(self) -> np.ndarray:
        """The request's cells."""
        return self.layout.geometry.cells_of(self.request.experiment.axes)

    @cached_property
    def _requested(self) -> set[int]:
        return set(self.cells.tolist())

    @cached_property
    def _cells_to_write(self) -> np.ndarray:
        """The request's cells, then any others whose draws must move into chunks of the present length."""
        return np.array([*self.cells, *sorted(self.inventory.carried.keys() - self._requested)])

    def missing(self, cell: int) -> np.ndarray:
        return self.inventory.missing(cell, self.layout.geometry.chunks(self.layout.n_samples[cell]))

    def to_write(self, cell: int) -> np.ndarray:
        """The missing chunks that this run writes."""
        if cell in self._requested:
            return self.missing(cell)
        pieces = self.inventory.carried.get(cell, [])
        return np.intersect1d(
            self.missing(cell), [k for each in pieces for k in self.layout.geometry.chunks_over(each)]
        )

    def will_be_complete(self, cell: int) -> bool:
        return cell in self._requested or len(self.missing(cell)) == len(self.to_write(cell))

    @cached_property
    def _counts_to_write(self) -> np.ndarray:
        counts = self.layout.geometry.chunks(self.layout.n_samples[self._cells_to_write])
        for position, cell in enumerate(self._cells_to_write.tolist()):
            if cell not in self._requested:
                counts[position] = len(self.to_write(cell))
            elif cell in self.inventory.present:  # counted, not listed, since a plan may be absurdly large
                counts[position] -= self.inventory.present[cell][: counts[position]].sum()
        return counts

    @cached_property
    def _chunk_bytes(self) -> np.ndarray:
        """For each cell, with the receipt."""
        geometry, total = self.layout.geometry, np.full(len(self.layout.n_samples), float(_DISK_BLOCK))
        for name in geometry.arrays:
            blocks = -(-geometry.stored_bytes(name, geometry.chunk_length) // _DISK_BLOCK)
            total += self.layout.has(name) * float(blocks * _DISK_BLOCK)
        return total

    @cached_property
    def _chunk_seconds(self) -> np.ndarray:
        length, needs = self.layout.geometry.chunk_length, [self.needs[cell] for cell in self._cells_to_write.tolist()]
        own = [max(length, n.block) * n.seconds_per_sample + (len(n.arrays) + 1) * _FILE_SECONDS for n in needs]
        return np.array(own) + self._chunk_bytes[self._cells_to_write] * _BYTE_SECONDS

    @property
    def chunks_to_draw(self) -> int:
        return int(self._counts_to_write.sum())

    @property
    def bytes_to_write(self) -> float:
        return float(self._counts_to_write @ self._chunk_bytes[self._cells_to_write])

    @property
    def sample_seconds(self) -> float:
        """A rough cost on one core."""
        return float(self._counts_to_write @ self._chunk_seconds)

    @cached_property
    def reduce_seconds(self) -> np.ndarray:
        geometry, counts = self.layout.geometry, self.layout.n_samples
        columns = np.prod(next(iter(geometry.arrays.values())).shape)
        return (counts > 0) * _REDUCE_CELL_SECONDS * columns + counts * self.reduce_seconds_per_sample

    @cached_property
    def reduce_seconds_per_sample(self) -> np.ndarray:
        arrays = self.layout.geometry.arrays
        values = np.sum([self.layout.has(name) * np.prod(spec.shape) for name, spec in arrays.items()], axis=0)
        return _REDUCE_VALUE_SECONDS * values

    def sample_tasks(
        self, threads: int, shard: tuple[int, int] = (0, 1), *, on_gpus: bool = False
    ) -> Iterator[tuple[list[Run], float]]:
        """Tasks with their costs, costliest cells first. They are made as they are asked for."""
        speed = _GPU_SPEED if on_gpus else 1
        target = speed * task_seconds(self.sample_seconds / speed, threads)

        def runs() -> Iterator[tuple[Run, float]]:
            # Shards are dealt every chunk in turn, drawn or not, in the grid's order, so that all agree.
            geometry = self.layout.geometry
            dealt = np.cumsum(geometry.chunks(self.layout.n_samples[self._cells_to_write]))
            for position in np.argsort(-self._chunk_seconds, kind="stable"):
                cell, seconds = int(self._cells_to_write[position]), float(self._chunk_seconds[position])
                missing = self.to_write(cell).astype(np.int64)
                missing = missing[(dealt[position] - 1 - missing) % shard[1] == shard[0]]
                longest = int(np.clip(target // seconds, 1, geometry.chunks_at_once))
                for stretch in np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1):
                    for first in range(0, len(stretch), longest):
                        part = stretch[first : first + longest]
                        yield self._run(cell, range(part[0], part[-1] + 1)), seconds * len(part)

        return batches(runs(), target)

    def _run(self, cell: int, chunks: range) -> Run:
        start, stop = (end * self.layout.geometry.chunk_length for end in (chunks.start, chunks.stop))
        pieces = self.inventory.carried.get(cell, [])
        return Run(cell, chunks, tuple(piece for piece in pieces if piece.start < stop and start < piece.stop))


def plan_for(request: Request, store: Store | None = None, counts: np.ndarray | None = None) -> Plan:
    """What a run would do, to give the request's cells these `counts` of draws or the spec's. Nothing is written."""
    store = store or Store(request.location)
    old = store.read_layout()
    found = take_inventory(store.objects, old) if old else Inventory()
    with request.code.imported():
        request = request.continuing(old) if old else request
        old = checked_against(old, found, request, store.objects) if old else None
        layout, needs = grown(old, request)
    inventory = found.renumbered(layout.geometry.cells_of(old.geometry.axes)) if old else found
    plan = Plan(request, old, found, layout, inventory, needs)
    n_samples = layout.n_samples.copy()
    n_samples[plan.cells] = [_count_kept(plan, cell) for cell in plan.cells.tolist()] if counts is None else counts
    grows = bool((n_samples > layout.n_samples).any())
    plan = replace(plan, layout=replace(layout, n_samples=n_samples))
    if grows:
        plan = _with_fitting_chunks(plan)
    _check_room(plan, store)
    return plan


def _count_kept(plan: Plan, cell: int) -> int:
    """A cell keeps the draws that it has, even if fewer are asked for."""
    asked, counted = plan.request.spec.samples, int(plan.layout.n_samples[cell])
    if counted <= asked:
        return asked
    reached = max((piece.stop for piece in plan.inventory.carried.get(cell, [])), default=0)
    if (there := plan.inventory.present.get(cell)) is not None:
        # What an abandoned, larger run never drew is not owed; a few chunks that were lost are.
        chunks = len(there) if there.mean() >= 0.5 else int(there.argmin())
        reached = max(reached, chunks * plan.layout.geometry.chunk_length)
    return max(asked, min(counted, reached))


def _with_fitting_chunks(plan: Plan) -> Plan:
    """Chunks that suited a pilot make too many files for a long run, and waste draws in a costlier cell."""
    layout, geometry = plan.layout, plan.layout.geometry
    length = fresh_length(plan.needs.values(), int(np.ceil(layout.n_samples[layout.n_samples > 0].mean())))
    fresh = replace(
        plan,
        layout=replace(layout, geometry=replace(geometry, chunk_length=length)),
        inventory=plan.inventory.all_carried(geometry),
    )
    if plan.old is None:
        return fresh
    if length > geometry.chunk_length:
        return fresh if plan.chunks_to_draw > 2 * fresh.chunks_to_draw + _NOTABLE_CHUNKS else plan
    return fresh if plan.sample_seconds > 2 * fresh.sample_seconds + _NOTABLE_SECONDS else plan


def _check_room(plan: Plan, store: Store) -> None:
    if plan.bytes_to_write > (free := store.objects.free_bytes()):
        raise GmdistError(
            f"samples: the draws need {plan.bytes_to_write / 1e9:,.2f} GB, but the disk has {free / 1e9:,.2f} GB free; "
            "lower samples, shrink the grid or choose another --store"
        )
    if plan.chunks_to_draw > MAX_CHUNKS:
        raise GmdistError(f"samples: {plan.chunks_to_draw:,} chunks is past the limit of {MAX_CHUNKS:,}; lower samples")


def task_seconds(total: float, threads: int) -> float:
    longest = max(_TASK_SECONDS[1], threads / _TASKS_PER_SECOND)
    return float(np.clip(total / (_TASKS_PER_THREAD * max(threads, 1)), _TASK_SECONDS[0], longest))


def batches(items: Iterable[tuple[Item, float]], target: float) -> Iterator[tuple[list[Item], float]]:
    batch: list[Item] = []
    total = 0.0
    for item, seconds in items:
        if batch and total + seconds > target:
            yield batch, total
            batch, total = [], 0.0
        batch.append(item)
        total += seconds
    if batch:
        yield batch, total

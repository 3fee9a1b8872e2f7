"""What a run has left to do, and its division into tasks of about equal cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from gmdist.errors import GmdistError
from gmdist.sweep.chunks import chunks_present
from gmdist.sweep.layout import Layout, grown
from gmdist.sweep.objects import Objects
from gmdist.sweep.request import Request
from gmdist.sweep.store import Store

Item = TypeVar("Item")

MAX_CHUNKS = 10**8
_FILE_SECONDS, _BYTE_SECONDS, _DISK_BLOCK = 2e-4, 1.5e-9, 4096
_REDUCE_CELL_SECONDS, _REDUCE_VALUE_SECONDS = 5e-3, 2e-8
# Long enough to hide Dask's few milliseconds, short enough that little is lost with a worker.
_TASK_SECONDS = (0.1, 2.0)
_TASKS_PER_THREAD = 32
#: On a large cluster tasks are made longer, so that the scheduler sees no more than this many.
_TASKS_PER_SECOND = 50
#: How many cores a GPU is taken to be worth. It is a guess, and only sizes tasks.
_GPU_SPEED = 100


class Run(NamedTuple):
    """Consecutive chunks of one cell."""

    cell: int
    chunks: range


@dataclass(frozen=True)
class Plan:
    request: Request
    layout: Layout
    #: Which chunks each cell had when the plan was made.
    present: dict[int, np.ndarray]

    @cached_property
    def cells(self) -> np.ndarray:
        """The request's cells."""
        return self.layout.geometry.cells_of(self.request.experiment.axes)

    def missing(self, cell: int) -> np.ndarray:
        return missing_chunks(self.layout, self.present, cell)

    @cached_property
    def _missing_counts(self) -> np.ndarray:
        counts = self.layout.geometry.chunks(self.layout.n_samples[self.cells])
        return counts - [
            self.present[cell][:count].sum() if cell in self.present else 0
            for cell, count in zip(self.cells, counts, strict=True)
        ]

    @cached_property
    def _chunk_bytes(self) -> np.ndarray:
        geometry = self.layout.geometry
        rounded = {name: -(-geometry.chunk_bytes(name) // _DISK_BLOCK) * _DISK_BLOCK for name in geometry.arrays}
        return np.sum([self.layout.has(name) * float(size) for name, size in rounded.items()], axis=0)

    @cached_property
    def _chunk_seconds(self) -> np.ndarray:
        length = self.layout.geometry.chunk_length
        own = [max(length, n.block) * n.seconds_per_sample + len(n.arrays) * _FILE_SECONDS for n in self.request.needs]
        return np.array(own) + self._chunk_bytes[self.cells] * _BYTE_SECONDS

    @property
    def chunks_to_draw(self) -> int:
        return int(self._missing_counts.sum())

    @property
    def bytes_to_write(self) -> float:
        return float(self._missing_counts @ self._chunk_bytes[self.cells])

    @property
    def sample_seconds(self) -> float:
        """A rough cost on one core."""
        return float(self._missing_counts @ self._chunk_seconds)

    @cached_property
    def reduce_seconds(self) -> np.ndarray:
        geometry, counts = self.layout.geometry, self.layout.n_samples
        columns = np.prod(next(iter(geometry.arrays.values())).shape)
        values = self._chunk_bytes / 8 * geometry.chunks(counts)
        return (counts > 0) * (_REDUCE_CELL_SECONDS * columns + _REDUCE_VALUE_SECONDS * values)

    def sample_tasks(
        self, threads: int, shard: tuple[int, int] = (0, 1), *, on_gpus: bool = False
    ) -> Iterator[tuple[list[Run], float]]:
        """Tasks with their costs, costliest cells first. They are made as they are asked for."""
        speed = _GPU_SPEED if on_gpus else 1
        target = speed * task_seconds(self.sample_seconds / speed, threads)

        def runs() -> Iterator[tuple[Run, float]]:
            # Shards are dealt every chunk in turn, drawn or not, in the grid's order, so that all agree.
            dealt = np.cumsum(self.layout.geometry.chunks(self.layout.n_samples[self.cells]))
            for position in np.argsort(-self._chunk_seconds, kind="stable"):
                cell, seconds = int(self.cells[position]), float(self._chunk_seconds[position])
                missing = self.missing(cell)
                missing = missing[(dealt[position] - 1 - missing) % shard[1] == shard[0]]
                longest = int(np.clip(target // seconds, 1, self.layout.geometry.chunks_at_once))
                for stretch in np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1):
                    for first in range(0, len(stretch), longest):
                        part = stretch[first : first + longest]
                        yield Run(cell, range(part[0], part[-1] + 1)), seconds * len(part)

        return batches(runs(), target)

    def with_counts(self, counts: np.ndarray, objects: Objects) -> Plan:
        """The plan for these numbers of draws in the request's cells, if the disk has room."""
        n_samples = self.layout.n_samples.copy()
        n_samples[self.cells] = counts
        plan = Plan(self.request, replace(self.layout, n_samples=n_samples), self.present)
        if plan.bytes_to_write > (free := objects.free_bytes()):
            raise GmdistError(
                f"samples: the draws need {plan.bytes_to_write / 1e9:,.2f} GB, "
                f"but the disk has {free / 1e9:,.2f} GB free; "
                "lower samples, shrink the grid or choose another --store"
            )
        if plan.chunks_to_draw > MAX_CHUNKS:
            raise GmdistError(
                f"samples: {plan.chunks_to_draw:,} chunks is past the limit of {MAX_CHUNKS:,}; lower samples"
            )
        return plan


def plan_for(request: Request, store: Store | None = None) -> Plan:
    """What a run would do. Nothing is written. A cell keeps the draws that it has, even if fewer are asked for."""
    store = store or Store(request.location)
    old, objects = store.read_layout(), store.objects
    layout = grown(old, request)
    plan = Plan(request, layout, {} if old is None else chunks_present(objects, layout))
    counts = np.full(len(plan.cells), request.spec.samples)
    for position, cell in enumerate(plan.cells):
        if cell in plan.present and (wanted := layout.n_samples[cell]) > request.spec.samples:
            # What an abandoned, larger run never drew is not owed; a few chunks that were lost are.
            length, there = layout.geometry.chunk_length, plan.present[cell]
            reached = len(there) if there.mean() >= 0.5 else int(there.argmin())
            counts[position] = max(request.spec.samples, min(wanted, reached * length))
    return plan.with_counts(counts, objects)


def missing_chunks(layout: Layout, present: dict[int, np.ndarray], cell: int) -> np.ndarray:
    there = np.zeros(layout.geometry.chunks(layout.n_samples[cell]), bool)
    known = present.get(cell, there)[: len(there)]
    there[: len(known)] = known
    return np.flatnonzero(~there)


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

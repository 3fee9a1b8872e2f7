"""The stages of a run: prepare the store, sample what is missing, reduce everything."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import xarray as xr

from gmdist.summary.result import CellResult
from gmdist.sweep import tasks
from gmdist.sweep.chunks import Chunks
from gmdist.sweep.plan import Plan, batches, task_seconds
from gmdist.sweep.store import Store

if TYPE_CHECKING:
    from gmdist.sweep.runner import Runner


class Advance(Protocol):
    def __call__(self, seconds: float, /) -> None: ...


class Progress(Protocol):
    def __call__(self, stage: str, seconds: float, /) -> AbstractContextManager[Advance]:
        """Follow a stage whose estimated cost is `seconds`."""


def prepare(plan: Plan, store: Store, device: str, threads: int = 1) -> tasks.Job:
    """Make the store match the plan's layout. Statistics that it has stay readable until new ones replace them."""
    layout = plan.layout.dumps()
    if store.objects.get(store.layout_key) != layout:
        store.write_layout(plan.layout)
    if not store.is_published():
        store.publish(plan.layout, store.read_statistics())
    chunks = Chunks(store.objects, plan.layout.geometry)
    return tasks.Job(
        plan.request.experiment, chunks, device, (store.layout_key, tasks.digest(layout)), plan.request.folder, threads
    )


def sample(plan: Plan, job: tasks.Job, runner: Runner, progress: Progress) -> None:
    runner.wait_for_a_worker()
    devices = runner.on_every_worker(tasks.check_worker, job)
    work = plan.sample_tasks(runner.threads, on_gpus=bool(devices) and "cpu" not in devices)
    with progress("sampling", plan.sample_seconds) as advance:
        for _, seconds in runner.map(tasks.sample, job, work):
            advance(seconds)


def reduce(plan: Plan, job: tasks.Job, store: Store, runner: Runner, progress: Progress) -> xr.Dataset:
    layout, geometry = plan.layout, plan.layout.geometry
    counts, requested = layout.n_samples.tolist(), set(plan.cells.tolist())
    results = [CellResult(0, note="all: no spec has asked for this cell")] * len(counts)
    small, large = [], []
    for cell in np.flatnonzero(counts).tolist():
        if cell not in requested and len(plan.missing(cell)):
            results[cell] = CellResult(0, note="all: its draws are not all there; rerun the spec that has this cell")
        elif counts[cell] <= geometry.samples_at_once:
            small.append(((cell, counts[cell]), plan.reduce_seconds[cell]))
        else:
            large.append(cell)
    total = float(plan.reduce_seconds.sum())
    with progress("reducing", total) as advance:
        work = ((batch, (batch, seconds)) for batch, seconds in batches(small, task_seconds(total, runner.threads)))
        for finished, (batch, seconds) in runner.map(tasks.reduce_cells, job, work):
            for (cell, _), result in zip(batch, finished, strict=True):
                results[cell] = result
            advance(seconds)
        for cell, result in _reduce_large(plan, job, runner, large, advance):
            results[cell] = result
    stats = plan.request.experiment.assemble(results, geometry.coordinates())
    for name in geometry.axes:
        stats[name].attrs["long_name"] = name
    unsorted = [name for name, values in geometry.axes.items() if values != sorted(values)]
    stats = (stats.sortby(unsorted) if unsorted else stats).assign_attrs(store.attributes(layout))
    store.publish(layout, stats)
    return stats


def _reduce_large(
    plan: Plan, job: tasks.Job, runner: Runner, cells: list[int], advance: Advance
) -> Iterator[tuple[int, CellResult]]:
    """Cells in parts. Summaries are merged in a fixed order, so the number of workers changes no bit."""
    geometry, counts = plan.layout.geometry, plan.layout.n_samples

    def starts(cell: int) -> range:
        return range(0, int(counts[cell]), geometry.samples_at_once)

    def one_pass(firsts: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        parts = (
            (cell, range(start, min(start + each.step, each.stop)), firsts.get(cell))
            for cell in cells
            for each in [starts(cell)]
            for start in each
        )
        summaries = _in_order(runner.map(tasks.summarise, job, ((part, i) for i, part in enumerate(parts))))

        def counted(cell: int) -> Iterator[Any]:
            for _ in starts(cell):
                yield next(summaries)
                advance(plan.reduce_seconds[cell] / len(starts(cell)) / 2)

        for cell in cells:
            statistic = job.cell(cell).second_pass(firsts[cell]) if firsts else job.cell(cell).first_pass()
            yield cell, statistic.finish(functools.reduce(statistic.merge, counted(cell)))

    if cells:
        yield from one_pass(dict(one_pass({})))


def _in_order(results: Iterable[tuple[Any, int]]) -> Iterator[Any]:
    early, due = {}, 0
    for result, position in results:
        early[position] = result
        while due in early:
            yield early.pop(due)
            due += 1

"""What runs on a worker. Draws go to the store and come from it; only small summaries are returned."""

from __future__ import annotations

import hashlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmdist.compute import resolve_device
from gmdist.errors import GmdistError
from gmdist.imports import search_in
from gmdist.summary.result import CellResult
from gmdist.sweep.chunks import Chunks
from gmdist.sweep.experiment import Cell, Experiment
from gmdist.sweep.plan import Run

_PROCESS = uuid.uuid4()
_log = logging.getLogger("gmdist")


@dataclass(frozen=True)
class Job:
    """What every task of a run shares. It is sent to each worker once."""

    experiment: Experiment
    chunks: Chunks
    #: "cpu", "cuda", or "auto" for a worker's GPU if it has one.
    device: str
    #: An object of the store, and its digest, by which a worker knows that it sees the same store.
    marker: tuple[str, str]
    folder: str
    threads: int = 1

    def check(self) -> None:
        if vars(self).get("checked_by") == _PROCESS:  # a job may be handed from one worker to the next
            return
        key, expected = self.marker
        if digest(self.chunks.objects.get(key) or b"") != expected:
            raise GmdistError(
                f"store: a worker cannot see {self.chunks.objects.location}; "
                "put the store on a filesystem that every node mounts at that path, or on S3"
            )
        vars(self)["checked_by"] = _PROCESS

    def cell(self, number: int) -> Cell:
        search_in(self.folder)
        return self.experiment.cell(self.chunks.geometry.point(number))


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def check_worker(job: Job) -> str:
    """Returns the device that this worker will use."""
    job.check()
    return resolve_device(job.device)


def sample(job: Job, runs: list[Run]) -> None:
    job.check()
    for run in runs:
        _draw(job, job.cell(run.cell), run)


def _draw(job: Job, cell: Cell, run: Run) -> None:
    """Whole chunks, even past the count, so that a late task can only rewrite what is already there."""
    length = job.chunks.geometry.chunk_length
    draws = cell.draw(range(run.chunks.start * length, run.chunks.stop * length), job.device, job.threads)
    for name, values in draws.items():
        for i, chunk in enumerate(run.chunks):
            job.chunks.write(name, run.cell, chunk, values[i * length : (i + 1) * length])


def _read(job: Job, cell: Cell, number: int, samples: range) -> tuple[dict[str, np.ndarray], int]:
    """These draws of a cell, and the index of the first. A damaged chunk is drawn again."""
    job.check()
    geometry, arrays = job.chunks.geometry, cell.needs.arrays

    def read(chunk: int) -> tuple[dict[str, Any], str | None]:
        """The chunk's arrays, and the key of the first that is damaged."""
        found = {name: job.chunks.read(name, number, chunk) for name in arrays}
        return found, next((geometry.key(name, number, chunk) for name in arrays if found[name] is None), None)

    def whole(chunk: int) -> dict[str, Any]:
        """Every array from one drawing, since another device or version may draw other networks."""
        found, damaged = read(chunk)
        if damaged:
            _log.warning("%s is damaged, and is being drawn again", damaged)
            _draw(job, cell, Run(number, range(chunk, chunk + 1)))
            found, damaged = read(chunk)
        if damaged:
            raise GmdistError(f"store: {damaged} does not read back as it was written; check the disk")
        return found

    first, skipped = divmod(samples.start, geometry.chunk_length)
    chunks = [whole(chunk) for chunk in range(first, geometry.chunks(samples.stop))]
    rows = slice(skipped, skipped + len(samples))
    return {
        name: np.concatenate([chunk[name] for chunk in chunks])[(rows, *map(slice, spec.shape))]
        for name, spec in arrays.items()
    }, samples.start


def reduce_cells(job: Job, cells: list[tuple[int, int]]) -> list[CellResult]:
    """Both passes, for cells that fit in memory at once. Each comes with its number of draws."""
    results = []
    for number, count in cells:
        cell = job.cell(number)
        draws = [_read(job, cell, number, range(count))]
        results.append(cell.second_pass(cell.first_pass().over(draws)).over(draws))
    return results


def summarise(job: Job, part: tuple[int, range, Any]) -> Any:
    """One part of a large cell: the first pass, or the second if the first's result is given."""
    number, samples, first = part
    cell = job.cell(number)
    statistic = cell.first_pass() if first is None else cell.second_pass(first)
    return statistic.summarise(*_read(job, cell, number, samples))


def call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)

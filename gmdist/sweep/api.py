"""A whole run, for the library, the command line and the Prefect flow alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from gmdist.report.folder import check_folder
from gmdist.report.page import Report, write_report
from gmdist.sweep import stages, tasks
from gmdist.sweep.clusters import connect
from gmdist.sweep.forecast import announce_if_long
from gmdist.sweep.options import Options
from gmdist.sweep.plan import Plan
from gmdist.sweep.planner import plan_for
from gmdist.sweep.precision import next_counts
from gmdist.sweep.request import Request, make_request, report_folder
from gmdist.sweep.runner import Runner
from gmdist.sweep.spec import SpecSource
from gmdist.sweep.store.store import Store

if TYPE_CHECKING:
    from distributed import Client

#: Quicker rounds on the way to a precision are not published, since each would have to wait for readers.
_SECONDS_BETWEEN_ROUNDS = 5.0
#: Calls a named stage. The flow makes each a Prefect task.
Stage = Callable[[str, Callable[[], Any]], Any]


@dataclass(frozen=True)
class Outcome:
    stats: xr.Dataset
    location: str
    chunks_drawn: int
    report: Report | None


@contextmanager
def no_progress(stage: str, seconds: float) -> Iterator[stages.Advance]:
    yield lambda seconds: None


def execute(
    request: Request,
    runner: Runner,
    *,
    report: bool = True,
    progress: stages.Progress = no_progress,
    stage: Stage = lambda name, work: work(),
    announce: Callable[[Plan, int], None] = announce_if_long,
) -> Outcome:
    store = Store(request.location)
    if report:
        check_folder(report_folder(request.location))
    with store.locked():
        plan = stage("plan", lambda: plan_for(request, store))
        announce(plan, runner.expected_threads())
        stats, drawn = _rounds(plan, store, runner, progress, stage)

        def on_workers(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
            return [each for each, _ in runner.map(tasks.call, function, ((x, None) for x in items), in_order=True)]

        folder = report_folder(request.location)
        written = stage("report", lambda: write_report(stats, folder, on_workers)) if report else None
    return Outcome(stats, request.location, drawn, written)


def _rounds(
    plan: Plan, store: Store, runner: Runner, progress: stages.Progress, stage: Stage
) -> tuple[xr.Dataset, int]:
    """Sample and reduce until the spec is met. Returns the statistics, and the number of chunks drawn."""
    request, precision = plan.request, plan.request.spec.precision
    at_start, drawn, published_at = plan.layout.n_samples[plan.cells], 0, time.monotonic()
    runner.wait_for_a_worker()
    while True:
        # Workers first, so that one whose code differs leaves the store as it was.
        runner.on_every_worker(tasks.check_code, stages.job_for(plan, store, runner.device))
        plan = stages.prepare(plan, store)
        job = stages.job_for(plan, store, runner.device)
        stage("sample", partial(stages.sample, plan, job, runner, progress))
        stats, drawn = stage("reduce", partial(stages.reduce, plan, job, runner, progress)), drawn + plan.chunks_to_draw
        counts = None if precision is None else next_counts(precision, plan, stats, at_start)
        is_last = counts is None or (counts == plan.layout.n_samples[plan.cells]).all()
        if is_last or time.monotonic() - published_at > _SECONDS_BETWEEN_ROUNDS:
            store.publish(plan.layout, stats, stats.attrs)
            published_at = time.monotonic()
        if is_last:
            return stats, drawn
        plan = plan_for(request, store, counts)


def run(
    spec: SpecSource,
    store: str | Path | None = None,
    client: Client | None = None,
    *,
    cluster: str = "local",
    workers: int | None = None,
    device: str | None = None,
    report: bool = False,
) -> xr.Dataset:
    """Run a sweep on Dask, without Prefect, and return its statistics. Only what the store lacks is drawn.

    `spec` is a TOML file, a preset's name or a dict. Without a `client`, a `cluster` lasts for the call.
    """
    request = make_request(spec, store)
    options = Options(cluster, workers, device) if client is None else Options()
    plan_for(request)
    with connect(options) if client is None else nullcontext(Runner(client, device or "auto")) as runner:
        return execute(request, runner, report=report).stats

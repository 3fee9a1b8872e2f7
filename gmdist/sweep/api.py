"""A whole run, for the library, the command line and the Prefect flow alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from gmdist.report.page import Report, check_folder, write_report
from gmdist.sweep import stages, tasks
from gmdist.sweep.chunks import chunks_present
from gmdist.sweep.clusters import connect
from gmdist.sweep.options import Options
from gmdist.sweep.plan import Plan, plan_for
from gmdist.sweep.precision import next_counts
from gmdist.sweep.request import Request, make_request, report_folder
from gmdist.sweep.runner import Runner
from gmdist.sweep.spec import SpecSource
from gmdist.sweep.store import Store

if TYPE_CHECKING:
    from distributed import Client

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
) -> Outcome:
    store = Store(request.location)
    if report:
        check_folder(report_folder(request.location))
    with store.locked():
        plan = stage("plan", lambda: plan_for(request, store))
        at_start, drawn = plan.layout.n_samples[plan.cells], 0

        def one_round(plan: Plan) -> xr.Dataset:
            job = stages.prepare(plan, store, runner.device)
            stage("sample", lambda: stages.sample(plan, job, runner, progress))
            return stage("reduce", lambda: stages.reduce(plan, job, store, runner, progress))

        while True:
            stats, drawn = one_round(plan), drawn + plan.chunks_to_draw
            if request.spec.precision is None:
                break
            counts = next_counts(request.spec.precision, plan, stats, at_start)
            if (counts == plan.layout.n_samples[plan.cells]).all():
                break
            plan = replace(plan, present=chunks_present(store.objects, plan.layout)).with_counts(counts, store.objects)

        def on_workers(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
            done = runner.map(tasks.call, function, ((item, i) for i, item in enumerate(items)))
            return [result for result, _ in sorted(done, key=lambda pair: pair[1])]

        folder = report_folder(request.location)
        written = stage("report", lambda: write_report(stats, folder, on_workers)) if report else None
    return Outcome(stats, request.location, drawn, written)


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

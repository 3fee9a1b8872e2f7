"""What the command line shows: the plan, progress, and the outcome."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from dask.system import CPU_COUNT
from dask.utils import format_bytes
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from gmdist.report.table import summary_table
from gmdist.sweep.api import Outcome
from gmdist.sweep.cluster.machine import Machine
from gmdist.sweep.cluster.options import Options
from gmdist.sweep.forecast import announcement, memory_line
from gmdist.sweep.plan import Plan
from gmdist.sweep.routing import NoGpuError
from gmdist.sweep.stages import Advance

_ROWS = 10
_COUNTED_TASKS = 10_000


def show_plan(plan: Plan, options: Options) -> None:
    plan, workers, gpus = _as_it_would_run(plan, options)
    tasks = _count(plan.sample_tasks(workers), plan.core_seconds)
    tasks += _count(plan.sample_tasks(gpus, on_gpus=True), plan.gpu_seconds)
    print(f"store: {plan.request.location}")
    print(f"cells: {len(plan.cells):,}, with {plan.layout.n_samples[plan.cells].sum():,} samples in all")
    print(f"tasks: {tasks:,}, to draw {plan.chunks_to_draw:,} chunks of {plan.layout.geometry.chunk_length:,} samples")
    print(f"disk: {format_bytes(int(plan.bytes_to_write))}")
    print(memory_line(plan))
    announce(plan, workers)


def _as_it_would_run(plan: Plan, options: Options) -> tuple[Plan, int, int]:
    """The routed plan, and the numbers of workers and of GPUs."""
    if options.is_on_this_machine:
        with suppress(NoGpuError):  # a login node, say, which can still tell whether a GPU is worth asking for
            machine = Machine.of(options)
            return machine.routed(plan), machine.workers, len(machine.gpus)
    workers = CPU_COUNT if options.cluster == "cuda" else options.workers or CPU_COUNT
    return plan.routed(options.worker_device), workers, options.workers or 1


def _count(tasks: Iterable[tuple[Any, float]], total_seconds: float) -> int:
    """Past some thousands, it is estimated from those."""
    costs = [seconds for _, seconds in islice(tasks, _COUNTED_TASKS)]
    return len(costs) if len(costs) < _COUNTED_TASKS else round(len(costs) * total_seconds / sum(costs))


def announce(plan: Plan, cores: int) -> None:
    print(announcement(plan, cores), flush=True)


@contextmanager
def progress_bar(stage: str, seconds: float) -> Iterator[Advance]:
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        "elapsed,",
        TimeRemainingColumn(),
        "left",
    )
    with Progress(stage, *columns, console=Console(stderr=True), refresh_per_second=4, disable=not seconds) as bar:
        task = bar.add_task(stage, total=seconds)
        yield lambda done: bar.advance(task, done)
        bar.update(task, completed=seconds)


def show_outcome(outcome: Outcome) -> None:
    summary = summary_table(outcome.stats, _ROWS, brief=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in summary.columns:
        table.add_column(column, justify="right", overflow="fold")
    for row in summary.rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    print(summary.legend)
    print(f"drawn: {outcome.chunks_drawn:,} chunks")
    print(f"store: {outcome.location}")
    if outcome.report is not None:
        print(f"report: {outcome.report.page}")

"""How long a task should be, and the packing of small pieces of work into tasks of that length."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")

# Long enough to hide Dask's few milliseconds, short enough that little is lost with a worker.
_TASK_SECONDS = (0.1, 2.0)
_TASKS_PER_THREAD = 32
#: On a large cluster tasks are made longer, so that the scheduler sees no more than this many.
_TASKS_PER_SECOND = 50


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

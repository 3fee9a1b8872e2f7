"""Threads, and keeping the libraries' own out of their way. Torch is never loaded for this."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

#: The most items that wait for a thread at once.
_MOST_QUEUED = 1024


def default_threads() -> int:
    """Torch's setting, or what it would be, without the second that loading torch takes."""
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(wanted), 1) if wanted.isdigit() else cores


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Torch rounds differently where it splits an array, so threads take whole pieces of work instead."""
    before = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 1
    if before > 1:
        sys.modules["torch"].set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            sys.modules["torch"].set_num_threads(before)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def in_threads(work: Callable[[Any], None], items: Sequence[Any], threads: int) -> None:
    """Do each item on one thread, whose libraries start no more of their own."""

    def alone(item: Any) -> None:
        with one_torch_thread():
            work(item)

    with one_torch_thread():
        if threads == 1 or len(items) == 1:
            for item in items:
                work(item)
            return
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(items), _MOST_QUEUED):
                list(pool.map(alone, items[first : first + _MOST_QUEUED]))

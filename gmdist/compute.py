"""Devices, threads and memory. Torch is loaded only when it is needed."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

from gmdist.errors import GmdistError


def resolve_device(device: object) -> str:
    """The device's name, once it is known to work. "auto" is this process's GPU if it has one."""
    if device == "cpu":
        return "cpu"
    import torch

    try:
        resolved = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else str(device))
        torch.zeros(1, dtype=torch.float64, device=resolved)
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise GmdistError(
            f"device: {str(device)!r} cannot be used here ({cause}); run where there is one, or use 'cpu'"
        ) from None
    return "cpu" if resolved.type == "cpu" else str(resolved)


def free_card_memory(device: str) -> int:
    """The bytes that new tensors can take. The driver counts torch's cache as used, but torch uses it again."""
    import torch

    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class _WithoutTf32:
    """Within this, a card keeps all 24 bits of float32 in products and convolutions, and not the 11 of TF32.

    The settings belong to the process, so the last thread to leave puts them back.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._changed: list[Any] = []

    def __enter__(self) -> None:
        from torch.backends import cuda, cudnn

        with self._lock:
            self._users += 1
            settings: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
            for setting in settings:
                if setting.fp32_precision == "tf32":
                    setting.fp32_precision = "ieee"
                    self._changed.append(setting)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                self._changed.pop().fp32_precision = "tf32"


without_tf32 = _WithoutTf32()


@contextmanager
def launching_triton(device: Any) -> Iterator[None]:
    """Triton runs on the current card, and builds its launcher with the machine's C compiler."""
    import torch

    try:
        with torch.cuda.device(device):
            yield
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        cause = f"{error.cmd[0]} failed" if isinstance(error, subprocess.CalledProcessError) else error
        raise GmdistError(
            f"device: Triton needs a C compiler and Python's headers to use the GPU ({cause}); "
            "install gcc and python3-dev, name a compiler in CC, or use 'cpu'"
        ) from error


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
            for first in range(0, len(items), 1024):  # bounds the queue
                list(pool.map(alone, items[first : first + 1024]))


def require_memory(field: str, size: float, what: str, way_out: str, free: float | None = None) -> None:
    if free is None and size > 2**28:
        free = psutil.virtual_memory().available
    if free is not None and size > free:
        raise GmdistError(
            f"{field}: {what} needs {size / 1e9:,.2f} GB of memory, and {free / 1e9:,.2f} GB is free; {way_out}"
        )

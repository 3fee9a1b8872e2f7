"""Timing and printing, shared by every benchmark."""

import gc
import os
import platform
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from threadpoolctl import threadpool_limits


@contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(before)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best(work, repeats=5):
    work()
    return min(seconds(work) for _ in range(repeats))


def per_item(work, budget=0.3, repeats=2):
    """The best time an item, with as many items as fill the budget."""
    work(1)
    gc.collect()
    gc.freeze()  # a collection of everything that is loaded would pass for a long batch
    n, least = 1, seconds(lambda: work(1))
    # Past the cost of a call with one item too, since gmdist draws whole blocks.
    while (took := seconds(lambda n=n: work(n))) < budget / 2 or (took < 8 * least and least < 0.2):
        n = max(n + 1, int(n * min(10, max(budget, 10 * least) / took)))
    return min(took, *(seconds(lambda: work(n)) for _ in range(repeats - 1))) / n


def command(*arguments, cwd=None, env=None):
    """Wall time of `gmdist ARGUMENTS`, the peak memory of its first process, and that of its largest child."""
    start, own, children = time.perf_counter(), 0, 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(
        [sys.executable, "-m", "gmdist", *map(str, arguments)], cwd=cwd, env=os.environ | (env or {}), **quiet
    )
    while True:
        try:
            code = process.wait(0.25)
            break
        except psutil.TimeoutExpired:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                children = max([children, *(child.memory_info().rss for child in process.children(recursive=True))])
    if code:
        raise RuntimeError(f"gmdist {arguments} exited with {code}")
    return time.perf_counter() - start, own, children


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if value >= size or unit == "ns":
            return f"{float(f'{value / size:.3g}'):g} {unit}"
    return None


def ratio(value):
    return f"{float(f'{value:.3g}'):,g}×" if value < 1e5 else f"{float(f'{value:.2g}'):,.0f}×"


def header(*names):
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def hardware():
    info = Path("/proc/cpuinfo")
    models = (
        [line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "numpy", "dask"))
    cpu = models[0] if models else platform.processor()
    return (
        f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores; "
        f"Python {platform.python_version()}, {packages}"
    )

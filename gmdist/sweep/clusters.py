"""Starting or joining a Dask cluster. Whatever is started listens on loopback, or speaks TLS."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from gmdist.errors import GmdistError
from gmdist.sweep.options import Options
from gmdist.sweep.runner import Runner

_LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",  # the default opens it on every interface, whatever `host` is
    "silence_logs": logging.ERROR,
    "preload": ["gmdist.sweep.warm_up"],
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Freed blocks of a few megabytes are reused at once; handing them back to the system costs a third of the run.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
WORKER_CONFIG = {
    "distributed.nanny.pre-spawn-environ": _ONE_THREAD | _KEEP_MEMORY,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def connect(options: Options) -> Iterator[Runner]:
    with ExitStack() as stack:
        target: Any
        if options.cluster == "local":
            target = stack.enter_context(_local(options.workers or CPU_COUNT))
        else:
            target = options.cluster
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError, RuntimeError) as error:
            raise GmdistError(
                f"cluster: no Dask scheduler answers at {options.cluster} ({error}); check the address"
            ) from None
        yield Runner(client)


@contextmanager
def _local(workers: int) -> Iterator[LocalCluster]:
    with (
        dask.config.set(WORKER_CONFIG),
        _main_not_rerun(),
        LocalCluster(
            n_workers=workers, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **_LOOPBACK
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _main_not_rerun() -> Iterator[None]:
    """A new process runs the caller's script again, unless that is named `__main__`. Workers need none of it."""
    main = sys.modules["__main__"]
    before, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = before

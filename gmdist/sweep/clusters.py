"""Starting or joining a Dask cluster. Whatever is started speaks TLS, with keys that only its owner has."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security

from gmdist.errors import GmdistError
from gmdist.sweep.options import Options
from gmdist.sweep.runner import Runner
from gmdist.sweep.worker_start import WORKER_ENVIRONMENT, deaf_to_ctrl_c

_LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tls://",
    "dashboard_address": "127.0.0.1:0",  # the default opens it on every interface, whatever `host` is
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.ERROR,
}
#: Dask's HTTP ports have no password and cannot be closed, so they are given nothing to serve.
_NO_HTTP: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
_WORKER_CONFIG = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def connect(options: Options) -> Iterator[Runner]:
    with ExitStack() as stack:
        target: Any = options.cluster
        tending: dict[str, Any] = {}
        device = options.worker_device
        if options.cluster == "slurm":
            from gmdist.sweep.slurm import asks_for_gpus, slurm_jobs

            device = options.device or ("cuda" if asks_for_gpus() else "cpu")
            stack.enter_context(dask.config.set(_NO_HTTP))
            jobs = stack.enter_context(slurm_jobs(options.workers or 1, device, WORKER_ENVIRONMENT))
            # A queue can be slow, and jobs that fail are noticed in other ways.
            target, tending = jobs.cluster, {"patience": "7 days", "tend": jobs.tend}
            tending["workers_to_come"] = len(jobs.cluster.plan)
        elif options.cluster in ("local", "cuda"):
            stack.enter_context(dask.config.set(_WORKER_CONFIG | _NO_HTTP))
            stack.enter_context(patch.dict(os.environ))  # Dask leaves the workers' settings in this process
            stack.enter_context(_main_not_rerun())
            # Workers import from their scratch folder, and Dask's default one is shared between users.
            scratch = TemporaryDirectory(prefix="gmdist-", dir=dask.config.get("temporary-directory", None))
            scratch_folder = stack.enter_context(scratch)
            with deaf_to_ctrl_c():
                target = stack.enter_context(_on_this_machine(options, scratch_folder))
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError, RuntimeError) as error:
            raise GmdistError(
                f"cluster: no Dask scheduler answers at {options.cluster} ({error}); check the address"
            ) from None
        yield Runner(client, device, **tending)


def _on_this_machine(options: Options, scratch_folder: str) -> Any:
    private = _LOOPBACK | {"security": Security.temporary(), "local_directory": scratch_folder}
    if options.cluster == "local":
        return LocalCluster(n_workers=options.workers or CPU_COUNT, threads_per_worker=1, **private)
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError:
        raise GmdistError("cluster: cuda needs dask-cuda; install gmdist with its [cuda] extra") from None
    return LocalCUDACluster(n_workers=options.workers, **private)


@contextmanager
def _main_not_rerun() -> Iterator[None]:
    """A new process runs the caller's script again, unless that is named `__main__`. Workers need none of it."""
    main = sys.modules["__main__"]
    before, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = before

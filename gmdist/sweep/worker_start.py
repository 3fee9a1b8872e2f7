"""The environment of the workers that gmdist starts, and a quick way to start local ones."""

import multiprocessing.forkserver
import os

WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Blocks of a few megabytes are freed and taken again at once, so they are not handed back to the system.
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


def start_fork_server() -> None:
    """Workers then fork from one process, which loads their libraries while this one loads its own.

    A process has only one fork server, so this is for the command line, before Dask is imported.
    """
    os.environ.update(WORKER_ENVIRONMENT, DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD="forkserver")
    multiprocessing.forkserver.set_forkserver_preload(["gmdist.sweep.warm_up"])
    multiprocessing.forkserver.ensure_running()

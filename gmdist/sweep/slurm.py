"""Workers as Slurm jobs, through dask-jobqueue. They are configured under `jobqueue.slurm` in Dask's settings."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed import Security, Status

from gmdist.errors import GmdistError

_CHECK_SECONDS = 5
#: Jobs that may end, for each one wanted, without any worker having been seen.
_FRUITLESS_ROUNDS = 3


def _setting(name: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{name}", None)


def asks_for_gpus() -> bool:
    return any("gpu" in line.lower() and "partition" not in line for line in _setting("job-extra-directives") or [])


class _Job(SLURMJob):
    """Dask retries a refused job for ever, and fails to close a cluster whose jobs are not marked closed."""

    refusal = ""

    async def start(self) -> None:
        try:
            await super().start()
        except RuntimeError as error:
            self.refusal, self.status = str(error).rpartition("stderr:")[2].strip() or "no reason given", Status.running

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed


class SlurmJobs:
    """Keeps a number of jobs in the queue. Dask itself does not replace one that Slurm has ended."""

    def __init__(self, cluster: SLURMCluster, wanted: int) -> None:
        self.cluster, self._wanted, self._checked, self._fruitless = cluster, wanted, time.monotonic(), 0

    def submit(self) -> None:
        async def submitted() -> None:
            await self.cluster

        self.cluster.scale(jobs=self._wanted)
        self.cluster.sync(submitted)
        for job in (job for job in list(self.cluster.workers.values()) if job.refusal):
            raise GmdistError(
                f"cluster: sbatch refused the job ({job.refusal}); check jobqueue.slurm in Dask's settings"
            )

    def tend(self, has_workers: bool) -> None:
        self._fruitless *= not has_workers
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        self._checked, jobs = time.monotonic(), dict(self.cluster.workers)
        queue = subprocess.run(
            ["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True, check=False
        )
        ended = [name for name, job in jobs.items() if job.job_id and job.job_id not in queue.stdout.split()]
        if queue.returncode or not ended:  # a busy controller is asked again later
            return
        self._fruitless += len(ended)
        if self._fruitless > _FRUITLESS_ROUNDS * self._wanted:
            raise GmdistError(
                f"cluster: {self._fruitless} Slurm jobs ended before a worker connected; "
                f"see the log of job {jobs[ended[0]].job_id}, and check jobqueue.slurm in Dask's settings"
            )
        for name in ended:
            jobs[name].status = Status.closed
            self.cluster.workers.pop(name, None)
        self.submit()


@contextmanager
def slurm_jobs(jobs: int, device: str, environment: dict[str, str]) -> Iterator[SlurmJobs]:
    if not shutil.which("sbatch"):
        raise GmdistError("cluster: there is no sbatch here; run on a Slurm login node, or use --cluster local")
    cores, directives = _setting("cores") or 1, _setting("job-extra-directives") or []
    own_tls = bool(dask.config.get("distributed.comm.tls.ca-file", None))
    # Jobs read their keys from here, so it must be on the shared filesystem. Only its owner can open it.
    with (
        TemporaryDirectory(prefix=".gmdist-tls-", dir=_setting("shared-temp-directory") or ".") as keys,
        SLURMCluster(
            job_cls=_Job,  # type: ignore[arg-type]
            cores=cores,
            memory=_setting("memory") or f"{4 * cores}GB",
            processes=_setting("processes") or (1 if device == "cuda" else cores),
            protocol="tls://",
            security=Security() if own_tls else True,
            shared_temp_directory=keys,
            # Dashboards speak plain HTTP, with no password.
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"}
            | (_setting("scheduler-options") or {}),
            worker_extra_args=[
                "--no-dashboard",
                "--dashboard-address",
                "127.0.0.1:0",
                *(_setting("worker-extra-args") or []),
            ],
            job_extra_directives=[*directives, *["--gres=gpu:1"] * (device == "cuda" and not asks_for_gpus())],
            job_script_prologue=[f"export {name}={value}" for name, value in environment.items()]
            + (_setting("job-script-prologue") or []),
        ) as cluster,
    ):
        kept = SlurmJobs(cluster, jobs)
        try:
            kept.submit()
            yield kept
        finally:  # the cluster would otherwise remove its key files after their folder has gone
            for name in ("ca_file", "key", "cert"):
                if file := getattr(cluster, f"_job_{name}", None):
                    file.close()

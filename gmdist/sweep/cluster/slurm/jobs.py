"""Workers as Slurm jobs. dask-jobqueue writes their script, from `jobqueue.slurm` in Dask's settings."""

import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, Self

import dask
from dask.utils import parse_bytes
from distributed import Security

from gmdist.errors import GmdistError
from gmdist.sweep.cluster.slurm.directives import cards_asked_for, job_name, require_this_cluster, with_a_card
from gmdist.sweep.cluster.slurm.queue import JobKeeper
from gmdist.sweep.plan import Plan


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """Importing dask-jobqueue makes Ctrl-C exit with 0. Undoing that afterwards would work only in the main thread."""
    install, signal.signal = signal.signal, lambda *_: None
    try:
        yield
    finally:
        signal.signal = install


with _signal_handlers_kept():
    from dask_jobqueue import SLURMCluster

_DASKS_WORKER = "distributed.cli.dask_worker"


def _setting(name: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{name}", None)


def _directives() -> list[str]:
    directives = _setting("job-extra-directives") or _setting("job-extra") or []  # dask-jobqueue reads both names
    return [directives] if isinstance(directives, str) else list(directives)


def asks_for_gpus() -> bool:
    return cards_asked_for(_directives()) > 0


class _Cluster(SLURMCluster):
    """A scheduler and a job script. Its jobs are submitted by a `JobKeeper`, and never by Dask."""

    #: Dask's word for the workers that are expected.
    plan: range = range(0)

    def job_script(self) -> str:
        """A job's workers are named ID, or ID-0, ID-1 and so on, after the job."""
        address = self.scheduler.contact_address or self.scheduler.address
        return self.job_cls(address, name="$SLURM_JOB_ID", **self.new_spec["options"]).job_script()

    def jobs_with_workers(self) -> set[str]:
        return {str(worker["name"]).partition("-")[0] for worker in list(self.scheduler_info["workers"].values())}


@dataclass(frozen=True)
class SlurmJobs:
    cluster: SLURMCluster
    #: To be called often, with whether the cluster has a worker.
    tend: Callable[[bool], None]
    #: Whether some job has yet to bring its workers.
    expects_workers: Callable[[], bool]


@dataclass(frozen=True)
class JobRequest:
    """What a run asks of Slurm. A dry run can tell it too."""

    jobs: int
    directives: list[str]
    #: How many of each job's cards get a worker.
    cards: int

    @classmethod
    def of(cls, jobs: int | None, device: str) -> Self:
        directives = with_a_card(_directives()) if device == "cuda" else _directives()
        require_this_cluster(directives)
        return cls(jobs or 1, directives, 0 if device == "cpu" else cards_asked_for(directives))

    @property
    def cores(self) -> int:
        return self.jobs * int(_job_shape(self.cards)["cores"])

    @property
    def gpus(self) -> int:
        return self.jobs * self.cards

    def idle_gpus_line(self, routed: Plan) -> str:
        """Nothing, unless the jobs hold cards for which this plan has no work."""
        held = self.jobs * cards_asked_for(self.directives)
        growing = routed.routing.growing(routed.cells, routed.layout.n_samples, routed.request.spec)
        if not held or routed.gpu_cells or growing:
            return ""
        return (
            f"slurm: the jobs hold {held} GPU{'s' * (held > 1)} that this run leaves idle; "
            "ask for none in jobqueue.slurm.job-extra-directives, and leave out --device"
        )


def _job_shape(cards: int) -> dict[str, Any]:
    """What a job asks for, and the workers that it starts: one for each core, and at least one for each card."""
    cores = max(_setting("cores") or 1, cards)
    memory = _setting("memory") or f"{4 * cores}GB"
    command = _setting("worker-command") or _DASKS_WORKER
    # Another command, such as dask-cuda's, divides a job's cards among processes of its own.
    processes = _setting("processes") or (1 if cards and command != _DASKS_WORKER else cores)
    if cards and command == _DASKS_WORKER:
        processes = max(processes, cards)
        command = f"gmdist.sweep.cluster.slurm.workers --job-workers {processes} --job-memory {parse_bytes(memory)}"
    return {"cores": cores, "memory": memory, "processes": processes, "worker_command": command}


@contextmanager
def slurm_jobs(request: JobRequest, environment: dict[str, str]) -> Iterator[SlurmJobs]:
    if not shutil.which("sbatch"):
        raise GmdistError("cluster: there is no sbatch here; run on a Slurm login node, or use --cluster local")
    jobs, directives, shape = request.jobs, request.directives, _job_shape(request.cards)
    name = job_name(directives) or _setting("name") or "gmdist"
    own_tls = bool(dask.config.get("distributed.comm.tls.ca-file", None))
    # Jobs read their keys from here, so it must be on the shared filesystem. Only its owner can open it.
    with (
        TemporaryDirectory(prefix=".gmdist-tls-", dir=_setting("shared-temp-directory") or ".") as keys,
        _Cluster(
            **shape,
            job_extra_directives=directives,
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
            job_script_prologue=[f"export {name}={value}" for name, value in environment.items()]
            + (_setting("job-script-prologue") or []),
        ) as cluster,
    ):
        cluster.plan = range(jobs * shape["processes"])
        try:
            with closing(JobKeeper(cluster.job_script(), jobs, cluster.jobs_with_workers, name)) as keeper:
                keeper.start()
                yield SlurmJobs(cluster, keeper.tend, keeper.expects_workers)
        finally:  # the cluster would otherwise remove its key files after their folder has gone
            for kind in ("ca_file", "key", "cert"):
                if file := getattr(cluster, f"_job_{kind}", None):
                    file.close()

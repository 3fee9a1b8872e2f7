"""Keeping a number of jobs in Slurm's queue, and leaving none behind.

Dask's own scaling is not used. It does not replace a job that Slurm has ended, and soon after it loses a worker it
cancels the job of that name, even if that is by then a replacement that waits in the queue.
"""

import re
import signal
import sys
import time
from collections.abc import Callable

from gmdist.errors import GmdistError
from gmdist.sweep.cluster.signals import deferred
from gmdist.sweep.cluster.slurm.commands import Job, NamedJobs, RefusalError

_CHECK_SECONDS = 5.0
#: Jobs that may end, for each one wanted, without any worker having been seen.
_FRUITLESS_ROUNDS = 3
#: How long sbatch may go on refusing, while the run has no job at all.
_REFUSAL_SECONDS = 600.0
#: How long a running job may be without the workers that it had, as when its node hangs.
_SILENCE_SECONDS = 60.0
#: The pause before each attempt to cancel the jobs at the end.
_CANCEL_PAUSES = (0.0, 1.0, 3.0)
#: squeue's reasons for a job that is over a limit, such as QOSMaxWallDurationPerJobLimit.
_OVER_A_LIMIT = re.compile("PartitionTimeLimit|PerJob")
#: Its reasons for a job that fits no node of its partition. Nodes that are down for a while can cause these too.
_FITS_NO_NODE = re.compile("PartitionNodeLimit|PartitionConfig")
#: A new job has PartitionConfig in place of its true reason until Slurm's scheduler passes, by default each minute.
_SETTLING_SECONDS = 90.0
#: Slurm holds a job that a node failed to start until somebody releases it.
_HELD_AFTER_A_FAILURE = re.compile("requeued.held")
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FIX = "check jobqueue.slurm in Dask's settings"


class JobKeeper:
    def __init__(
        self, script: str, wanted: int, jobs_with_workers: Callable[[], set[str]], name: str = "gmdist"
    ) -> None:
        self._script, self._wanted, self._jobs_with_workers = script, wanted, jobs_with_workers
        self._slurm = NamedJobs(name)
        #: For each job's id, when it last had a worker. None until it has had one.
        self._jobs: dict[str, float | None] = {}
        self._given_up: set[str] = set()
        self._unfit_since: dict[str, float] = {}
        self._checked = self._last_had_a_job = time.monotonic()
        self._fruitless, self._has_had_workers = 0, False
        self._reasons_told: set[str] = set()

    def start(self) -> None:
        self._top_up(patience=0)

    def expects_workers(self) -> bool:
        """Whether a job waits in the queue, or has started and has yet to connect."""
        return None in self._jobs.values()

    def tend(self, has_workers: bool) -> None:
        """Replace the jobs that have ended or are of no more use."""
        if has_workers:
            self._fruitless, self._has_had_workers = 0, True
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        queue = self._slurm.in_queue()
        self._checked = time.monotonic()
        if queue is None:  # a busy controller is asked again later
            return
        self._adopt(queue)
        if self._jobs:
            self._last_had_a_job = self._checked
        for job in self._jobs_with_workers() & self._jobs.keys():
            self._jobs[job] = self._checked
        lost = [job for job in self._jobs if job not in queue or not self._is_of_use(job, queue[job])]
        self._given_up.update(lost)
        self._fruitless += sum(self._jobs.pop(job) is None for job in lost)
        if unwanted := queue.keys() - self._jobs.keys():  # if this fails, they are still there at the next check
            self._slurm.cancel(unwanted)
        if lost and not has_workers and self._fruitless > _FRUITLESS_ROUNDS * self._wanted:
            raise GmdistError(
                f"cluster: {self._fruitless} Slurm jobs ended before a worker connected; "
                f"see the log of job {lost[0]}, and {_FIX}"
            )
        self._tell_why_pending([queue[job] for job in self._jobs])
        self._top_up(_REFUSAL_SECONDS)

    def close(self) -> None:
        """Cancel every job, or say which are left."""
        left, are_gone = list(self._jobs), False
        try:
            for pause in _CANCEL_PAUSES:
                time.sleep(pause)
                with deferred(*_ENDING_SIGNALS):
                    are_gone = self._slurm.cancel()
                    if (queue := self._slurm.in_queue()) is not None:
                        left, are_gone = list(queue), not queue
                if are_gone:
                    return
        finally:
            if not are_gone:
                print(
                    f"slurm: could not cancel this run's jobs ({' '.join(left) or 'if it has any'}); "
                    f"run scancel --name={self._slurm.name}",
                    file=sys.stderr,
                )

    def _adopt(self, queue: dict[str, Job]) -> None:
        """Take on the jobs that sbatch submitted without saying so, as far as they are wanted."""
        for job in queue:
            if job not in self._given_up and len(self._jobs) < self._wanted:
                self._jobs.setdefault(job, None)

    def _is_of_use(self, job: str, found: Job) -> bool:
        if found.state == "PENDING":
            if self._never_starts(job, found):
                raise GmdistError(f"cluster: Slurm will never start job {job} ({found.reason}); {_FIX}")
            self._jobs[job] = None  # it may have been preempted, and be waiting to start again
            return not _HELD_AFTER_A_FAILURE.search(found.reason)
        last_worker = self._jobs[job]
        return last_worker is None or self._checked - last_worker < _SILENCE_SECONDS

    def _never_starts(self, job: str, found: Job) -> bool:
        if found.reason == "DependencyNeverSatisfied":
            return True
        if "," in found.partitions:  # the reason is that of only one of them
            return False
        if _FITS_NO_NODE.search(found.reason):
            has_lasted = self._checked - self._unfit_since.setdefault(job, self._checked) >= _SETTLING_SECONDS
            return has_lasted and not self._has_had_workers  # the jobs are alike, so if one has run, this one fits
        self._unfit_since.pop(job, None)
        return bool(_OVER_A_LIMIT.search(found.reason))

    def _tell_why_pending(self, jobs: list[Job]) -> None:
        pending = [job for job in jobs if job.state == "PENDING"]
        reasons = {job.reason for job in pending} - {"None"}  # Slurm has not looked at such a job yet
        if reasons and reasons != self._reasons_told:
            count = f"{len(pending)} job{'s' * (len(pending) > 1)}"
            print(f"slurm: {count} pending ({', '.join(sorted(reasons))})", file=sys.stderr, flush=True)
        self._reasons_told = reasons

    def _top_up(self, patience: float) -> None:
        """A refusal, from a limit on submitted jobs or a busy controller, is tried again at the next check."""
        try:
            while len(self._jobs) < self._wanted:
                with deferred(*_ENDING_SIGNALS):  # or the job might reach the queue after the others are cancelled
                    self._jobs[self._slurm.submit(self._script)] = None
        except RefusalError as refusal:
            self._adopt(self._slurm.in_queue() or {})
            if not self._jobs and time.monotonic() - self._last_had_a_job >= patience:
                raise GmdistError(f"cluster: sbatch refused the job ({refusal}); {_FIX}") from None

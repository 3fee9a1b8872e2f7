"""Keeping a number of jobs in Slurm's queue.

Dask's own scaling is not used. It does not replace a job that Slurm has ended, and soon after it loses a worker it
cancels the job of that name, even if that is by then a replacement that waits in the queue.
"""

import os
import re
import subprocess
import time
from collections.abc import Callable

from gmdist.errors import GmdistError

_CHECK_SECONDS = 5.0
#: Jobs that may end, for each one wanted, without any worker having been seen.
_FRUITLESS_ROUNDS = 3
#: How long sbatch may go on refusing, while the run has no job at all.
_REFUSAL_SECONDS = 600.0
#: How long a running job may be without the workers that it had, as when its node hangs.
_SILENCE_SECONDS = 60.0
#: squeue's reasons for waiting that no wait will mend, such as QOSMaxWallDurationPerJobLimit.
_NEVER_STARTS = re.compile("PartitionTimeLimit|PerJob|DependencyNeverSatisfied")
#: Slurm holds a job that a node failed to start until somebody releases it.
_HELD_AFTER_A_FAILURE = re.compile("requeued.held")
_FIX = "check jobqueue.slurm in Dask's settings"


def _slurm(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(command, input=script, env=environment, capture_output=True, text=True, check=False)


class JobKeeper:
    def __init__(self, script: str, wanted: int, jobs_with_workers: Callable[[], set[str]]) -> None:
        self._script, self._wanted, self._jobs_with_workers = script, wanted, jobs_with_workers
        #: For each job's id, when it last had a worker. None until it has had one.
        self._jobs: dict[str, float | None] = {}
        self._checked = self._last_had_a_job = time.monotonic()
        self._fruitless = 0

    def start(self) -> None:
        self._top_up(patience=0)

    def tend(self, has_workers: bool) -> None:
        """Replace the jobs that have ended or are of no more use."""
        if has_workers:
            self._fruitless = 0
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        # Without --all, jobs in hidden partitions would seem to have ended.
        queue = _slurm("squeue", "--me", "--all", "--noheader", "--format=%i %T %r")
        self._checked = time.monotonic()
        if queue.returncode:  # a busy controller is asked again later
            return
        if self._jobs:
            self._last_had_a_job = self._checked
        for job in self._jobs_with_workers() & self._jobs.keys():
            self._jobs[job] = self._checked
        states = dict(line.split(" ", 1) for line in queue.stdout.splitlines() if " " in line)
        lost = [job for job in self._jobs if not self._is_of_use(job, states.get(job, "ENDED"))]
        self._cancel(lost)
        self._fruitless += sum(self._jobs.pop(job) is None for job in lost)
        if lost and not has_workers and self._fruitless > _FRUITLESS_ROUNDS * self._wanted:
            raise GmdistError(
                f"cluster: {self._fruitless} Slurm jobs ended before a worker connected; "
                f"see the log of job {lost[0]}, and {_FIX}"
            )
        self._top_up(_REFUSAL_SECONDS)

    def close(self) -> None:
        self._cancel(list(self._jobs))

    def _is_of_use(self, job: str, state_and_reason: str) -> bool:
        state, _, reason = state_and_reason.partition(" ")
        if state in ("ENDED", "COMPLETING"):  # a sick node can take hours to complete a job
            return False
        if state == "PENDING":
            if _NEVER_STARTS.search(reason):
                raise GmdistError(f"cluster: Slurm will never start job {job} ({reason}); {_FIX}")
            self._jobs[job] = None  # it may have been preempted, and be waiting to start again
            return not _HELD_AFTER_A_FAILURE.search(reason)
        last_worker = self._jobs[job]
        return last_worker is None or self._checked - last_worker < _SILENCE_SECONDS

    def _top_up(self, patience: float) -> None:
        """A refusal, from a limit on submitted jobs or a busy controller, is tried again at the next check."""
        while len(self._jobs) < self._wanted:
            reply = _slurm("sbatch", "--parsable", script=self._script)
            # It prints ID or ID;CLUSTER, perhaps among a site's own messages.
            if submitted := re.search(r"^(\d+)(;\S+)?$", reply.stdout, re.MULTILINE):
                self._jobs[submitted[1]] = None
            elif self._jobs or time.monotonic() - self._last_had_a_job < patience:
                return
            else:
                cause = " ".join(reply.stderr.split()) or "no reason given"
                raise GmdistError(f"cluster: sbatch refused the job ({cause}); {_FIX}")

    @staticmethod
    def _cancel(jobs: list[str]) -> None:
        if jobs:
            _slurm("scancel", *jobs)

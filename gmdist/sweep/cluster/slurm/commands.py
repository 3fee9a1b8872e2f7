"""Slurm's commands, for the jobs of one run.

The jobs share a name that no others have. So they are found and cancelled even if sbatch never told their ids.
"""

import os
import re
import secrets
import subprocess
from collections.abc import Collection
from typing import NamedTuple

#: Slurm's own commands give up on a busy controller sooner than this.
_COMMAND_SECONDS = 120


class Job(NamedTuple):
    state: str
    #: With commas, if it may run in any of several.
    partitions: str
    reason: str


class RefusalError(Exception):
    """sbatch gave no id. If it only timed out, the job may be in the queue all the same."""


def _slurm(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(
            command,
            input=script,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {_COMMAND_SECONDS} s")


class NamedJobs:
    def __init__(self, stem: str) -> None:
        # squeue would read a comma as the start of another name, and a shell would stumble on much else.
        self.name = re.sub(r"[^\w.-]", "_", stem) + "-" + secrets.token_hex(6)

    def submit(self, script: str) -> str:
        """Returns the job's id."""
        reply = _slurm("sbatch", "--parsable", f"--job-name={self.name}", script=script)
        # It prints ID or ID;CLUSTER, perhaps among a site's own messages.
        if submitted := re.search(r"^(\d+)(;\S+)?$", reply.stdout, re.MULTILINE):
            return submitted[1]
        raise RefusalError(" ".join(reply.stderr.split()) or "no reason given")

    def in_queue(self) -> dict[str, Job] | None:
        """Those that wait or run, by id. None if the controller does not answer."""
        # Without --all, jobs in hidden partitions would seem to have ended.
        reply = _slurm("squeue", "--me", "--all", f"--name={self.name}", "--noheader", "--format=%i|%T|%P|%r")
        if reply.returncode:
            return None
        rows = re.findall(r"^(\d+)\|(.*?)\|(.*?)\|(.*)$", reply.stdout, re.MULTILINE)
        # A sick node can take hours to complete a job that has ended.
        return {job: Job(state, *rest) for job, state, *rest in rows if state != "COMPLETING"}

    def cancel(self, jobs: Collection[str] = ()) -> bool:
        """These, or else all. Returns whether scancel reported success."""
        return _slurm("scancel", f"--name={self.name}", *jobs).returncode == 0

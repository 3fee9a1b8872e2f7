"""A run's jobs, against stand-ins for Slurm's commands that can be slow, fail or lie."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import dask
import pytest

from gmdist import GmdistError
from gmdist.cli.terminal import show_plan
from gmdist.sweep.cluster.options import Options
from gmdist.sweep.cluster.slurm import queue as slurm_queue
from gmdist.sweep.cluster.slurm.jobs import JobRequest
from gmdist.sweep.cluster.slurm.queue import JobKeeper
from gmdist.sweep.planner import plan_for
from gmdist.sweep.request import make_request
from tests.processes import python, started, until
from tests.specs import SMALL, write_spec

#: A job is a file jobs/ID that holds its name. Each command first runs before-COMMAND; sbatch also runs after-sbatch.
COMMANDS = {
    "sbatch": 'echo >>count; id=$(wc -l <count); echo "${2#*=}" >jobs/$id; . ./after-sbatch; echo $id',
    "squeue": 'for id in $(ls jobs); do grep -qx -- "${3#*=}" jobs/$id && echo "$id|$(cat state)"; done; true',
    "scancel": 'name=${1#*=}; shift; cd jobs; for id in ${*:-$(ls)}; do grep -qx -- "$name" $id && rm $id; done; true',
}
TIMED_OUT = "echo 'Socket timed out' >&2; exit 1"


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        (folder / "jobs").mkdir(parents=True)
        for name, body in COMMANDS.items():
            self.set(f"before-{name}", "")
            self.set(name, f"#!/bin/sh\ncd {folder}; . ./before-{name}; {body}\n")
            (folder / name).chmod(0o755)
        self.set("after-sbatch", "")
        self.set("state", "PENDING|all|None")

    def set(self, name, text):
        (self.folder / name).write_text(text)

    def jobs(self):
        return sorted(int(path.name) for path in (self.folder / "jobs").iterdir())


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'slurm'}:{os.environ['PATH']}")
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__INTERFACE", "lo")
    monkeypatch.setattr(slurm_queue, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(slurm_queue, "_CANCEL_PAUSES", (0, 0, 0))
    monkeypatch.setattr(slurm_queue, "_SETTLING_SECONDS", 0)
    return StandIn(tmp_path / "slurm")


def keeping(wanted, jobs_with_workers=set):
    keeper = JobKeeper("", wanted, jobs_with_workers)
    keeper.start()
    return closing(keeper)


def test_jobs_that_sbatch_submits_without_saying_so_are_adopted_and_cancelled(slurm):
    slurm.set("jobs/99", "another-run\n")
    slurm.set("after-sbatch", TIMED_OUT)
    with keeping(2) as keeper:
        for _ in range(4):
            keeper.tend(False)
        assert slurm.jobs() == [1, 2, 99]
        slurm.set("jobs/50", (slurm.folder / "jobs/1").read_text())  # one that reached the queue late
        keeper.tend(False)
        assert slurm.jobs() == [1, 2, 99]
    assert slurm.jobs() == [99]


def test_a_useless_job_is_cancelled_again_if_scancel_fails(slurm):
    with keeping(1) as keeper:
        slurm.set("state", "PENDING|all|launch failed requeued held")
        slurm.set("before-scancel", TIMED_OUT)
        keeper.tend(False)
        slurm.set("state", "PENDING|all|Priority")
        slurm.set("before-scancel", "")
        keeper.tend(False)
        assert slurm.jobs() == [2]


def test_scancel_is_tried_again_at_the_end_and_jobs_that_stay_are_named(slurm, capsys):
    with keeping(2):
        slurm.set("before-scancel", f": >before-scancel; {TIMED_OUT}")
    assert (slurm.jobs(), capsys.readouterr().err) == ([], "")
    with keeping(2):
        slurm.set("before-scancel", TIMED_OUT)
    said = capsys.readouterr().err
    assert "could not cancel this run's jobs (3 4)" in said
    slurm.set("before-scancel", "")
    subprocess.run(said.partition("; run ")[2].split(), check=True)
    assert slurm.jobs() == []


@pytest.mark.parametrize("moment", ["before-sbatch", "after-sbatch", "before-scancel"])
def test_ctrl_c_during_a_slow_command_leaves_no_job(moment, slurm, capsys, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    slurm.set(moment, "kill -INT $PPID; sleep 0.4")
    with pytest.raises(KeyboardInterrupt), closing(JobKeeper("", 2, set)) as keeper:
        keeper.start()
    assert (slurm.folder / "count").exists()
    assert (slurm.jobs(), capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize("reason", ["PartitionTimeLimit", "PartitionNodeLimit", "PartitionConfig", "QOSMaxGRESPerJob"])
def test_a_partitions_refusal_is_final_only_if_the_job_has_no_other(reason, slurm, capsys):
    with keeping(1) as keeper:
        slurm.set("state", f"PENDING|all,gpu|{reason}")
        keeper.tend(False)
        assert capsys.readouterr().err == f"slurm: 1 job pending ({reason})\n"
        slurm.set("state", f"PENDING|gpu|{reason}")
        with pytest.raises(GmdistError, match=f"never start.*{reason}"):
            keeper.tend(False)


def test_a_new_jobs_provisional_reason_does_not_fail_the_run(slurm, monkeypatch):
    monkeypatch.setattr(slurm_queue, "_SETTLING_SECONDS", 1e-9)
    with keeping(1) as keeper:
        for reason in ("PartitionConfig", "PartitionDown", "PartitionConfig"):
            slurm.set("state", f"PENDING|gpu|{reason}")
            keeper.tend(False)
        with pytest.raises(GmdistError, match="never start"):
            keeper.tend(False)


def test_jobs_that_have_fitted_wait_for_their_nodes_and_each_new_reason_is_told(slurm, capsys):
    connected = set()
    with keeping(2, lambda: connected) as keeper:
        for reason in ("None", "Priority", "Priority", "PartitionNodeLimit", "PartitionNodeLimit"):
            slurm.set("state", f"PENDING|all|{reason}")
            keeper.tend(True)
        assert (
            capsys.readouterr().err == "slurm: 2 jobs pending (Priority)\nslurm: 2 jobs pending (PartitionNodeLimit)\n"
        )
        slurm.set("state", "RUNNING|all|None")
        for job in "12":
            assert keeper.expects_workers()
            connected.add(job)
            keeper.tend(True)
        assert not keeper.expects_workers()


@pytest.mark.parametrize("line", ["-M other", "-Mother", "--clusters=other", "--cluster other"])
def test_another_cluster_is_refused(line):
    with (
        dask.config.set({"jobqueue.slurm.job-extra-directives": [line]}),
        pytest.raises(GmdistError, match="another Slurm cluster"),
    ):
        JobRequest.of(1, "cpu")


@pytest.mark.parametrize(("width", "device", "is_idle"), [(4000, None, False), (4000, "cpu", True), (2, None, True)])
def test_a_dry_run_counts_the_jobs_cores_and_their_idle_cards(width, device, is_idle, tmp_path, capsys):
    spec = {"samples": 10**7, "network": {"depth": 2, "weights": "uniform", "width": width}}
    with dask.config.set({"jobqueue.slurm.cores": 16, "jobqueue.slurm.job-extra-directives": ["--gres=gpu:2"]}):
        show_plan(plan_for(make_request(spec, tmp_path / "s")), Options("slurm", 4, device))
    said = capsys.readouterr().out
    assert "on 64 cores" in said
    assert ("hold 8 GPUs that this run leaves idle" in said) == is_idle


@pytest.mark.cluster
def test_a_programs_own_ctrl_c_handler_is_kept_and_any_thread_may_use_slurm():
    script = """if True:
        import importlib, signal
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGINT, print)
        ThreadPoolExecutor().submit(importlib.import_module, "gmdist.sweep.cluster.slurm.jobs").result()
        assert signal.signal(signal.SIGINT, signal.SIG_DFL) is print
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.cluster
@pytest.mark.parametrize(("on_hang_up", "status"), [("--default-signal=HUP", 129), ("--ignore-signal=HUP", 130)])
def test_a_hang_up_or_under_nohup_ctrl_c_ends_the_command_and_its_jobs(on_hang_up, status, slurm, tmp_path):
    command = python("gmdist", "run", write_spec(tmp_path, SMALL), "--no-prefect", "--cluster", "slurm")
    env = os.environ | {"DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES": "['-G 1', '-J mine']"}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started("env", "--default-signal=INT", on_hang_up, *command, **options) as run:
        until(slurm.jobs)
        assert run.stdout.readline().startswith("time:")
        assert (slurm.folder / "jobs/1").read_text().startswith("mine-")
        run.send_signal(signal.SIGHUP)
        if status == 130:
            run.send_signal(signal.SIGINT)
        assert "hold 1 GPU that this run leaves idle" in run.communicate(timeout=60)[1]
        assert run.returncode == status
    assert slurm.jobs() == []
    assert not list(tmp_path.glob(".gmdist-tls*"))

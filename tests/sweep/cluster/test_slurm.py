import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import dask
import pytest
from distributed import Client

from gmdist import GmdistError
from gmdist.sweep.cluster.slurm import queue as slurm_queue
from gmdist.sweep.cluster.slurm.jobs import JobRequest, slurm_jobs
from gmdist.sweep.cluster.slurm.queue import JobKeeper
from tests.processes import python, started, until
from tests.specs import LONGER, SMALL, assert_same_store, cli, has_chunks, write_spec
from tests.sweep.cluster.test_slurm_directives import CARDS

pytestmark = [pytest.mark.cluster, pytest.mark.skipif("GMDIST_TEST_SLURM" not in os.environ, reason="see .ci/slurm")]
DEPLOY = Path(__file__).parents[3] / "deploy"


@pytest.fixture
def env():
    yield os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DASK_JOBQUEUE__SLURM__INTERFACE": "lo",
    }
    until(lambda: not queue(), 40)


def queue(*filters):
    return subprocess.check_output(["squeue", "--all", "--noheader", "--format=%i", *filters], text=True).split()


def job_script(directives="", command="sleep 300"):
    return f"#!/bin/sh\n#SBATCH -n 1 --mem=100M --chdir=/ --output=/dev/null\n#SBATCH {directives}\n{command}\n"


def submit(script):
    return subprocess.check_output(["sbatch", "--parsable"], input=script, text=True).strip()


@contextmanager
def somebody_elses_job():
    """It takes the whole node as soon as that is free, so later jobs wait."""
    job = submit(job_script("--exclusive"))
    try:
        yield job
    finally:
        subprocess.run(["scancel", job], check=True)


def on_slurm(spec, *flags):
    return "run", spec, "--store", "s", "--no-prefect", "--cluster", "slurm", *flags


def test_a_cluster_run_speaks_tls_and_replaces_a_cancelled_job(env, undisturbed, tmp_path):
    with started(
        *python("gmdist", *on_slurm(write_spec(tmp_path, LONGER), "--workers", 2)), cwd=tmp_path, env=env
    ) as run:
        until(lambda: has_chunks(tmp_path / "s"))
        first = queue()
        subprocess.run(["scancel", *first], check=True)
        assert len(first) == 2
        until(lambda: set(queue()) - set(first))
        assert run.wait(150) == 0
    assert "tls://127.0.0.1" in (tmp_path / f"slurm-{first[0]}.out").read_text()
    assert not list(tmp_path.glob(".gmdist-tls*"))
    assert_same_store(tmp_path / "s", undisturbed)


def test_a_replacement_that_waits_in_a_busy_queue_is_kept(env, undisturbed, tmp_path):
    """One job with one worker, so that Dask would give both jobs the lost worker's name."""
    with started(*python("gmdist", *on_slurm(write_spec(tmp_path, LONGER))), cwd=tmp_path, env=env) as run:
        until(lambda: has_chunks(tmp_path / "s"))
        (first,) = queue()
        with somebody_elses_job() as other:
            subprocess.run(["scancel", first], check=True)
            (replacement,) = until(lambda: set(queue()) - {first, other})
            time.sleep(dask.utils.parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout")) + 2)
            assert queue("--states=PENDING") == [replacement]
        assert run.wait(150) == 0
    assert_same_store(tmp_path / "s", undisturbed)


@pytest.fixture
def keeper(env, monkeypatch):
    """Starts keeping jobs that only sleep. It looks at the queue whenever it is tended."""
    monkeypatch.setattr(slurm_queue, "_CHECK_SECONDS", 0)

    @contextmanager
    def keeping(wanted, directives="", jobs_with_workers=set):
        with closing(JobKeeper(job_script(directives), wanted, jobs_with_workers)) as kept:
            kept.start()
            yield kept

    return keeping


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Puts some shell code in front of one of Slurm's commands."""
    real = {name: shutil.which(name) for name in ("sbatch", "squeue")}
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def wrapped(name, prefix):
        (tmp_path / name).write_text(f'#!/bin/sh\n{prefix} {real[name]} "$@"\n')
        (tmp_path / name).chmod(0o755)

    return wrapped


def test_jobs_that_squeue_would_hide_are_not_submitted_again(keeper, wrap, monkeypatch):
    for name in ("sbatch", "squeue"):  # root sees hidden partitions
        wrap(name, "cd /; setpriv --reuid=nobody --regid=nogroup --clear-groups")
    with keeper(2, "-p hidden --hold") as kept, monkeypatch.context() as patch:
        before = queue()
        patch.setenv("SQUEUE_PARTITION", "gpu")
        kept.tend(False)
        patch.undo()
        assert len(before) == 2
        assert queue() == before


def test_a_controller_that_refuses_for_a_while_is_asked_again(keeper, wrap, monkeypatch):
    with keeper(2, "--hold") as kept:
        subprocess.run(["scancel", *queue()], check=True)
        wrap("sbatch", "echo 'Socket timed out' >&2; exit 1;")
        kept.tend(False)
        wrap("sbatch", "echo 'Your account has 500 hours left';")
        kept.tend(False)
        replacements = queue()
        assert len(replacements) == 2
        wrap("squeue", "exit 1;")
        kept.tend(False)
        wrap("squeue", "")
        assert queue() == replacements

        subprocess.run(["scancel", *replacements], check=True)
        wrap("sbatch", "echo 'No hours left' >&2; exit 1;")
        monkeypatch.setattr(slurm_queue, "_REFUSAL_SECONDS", 0)
        with pytest.raises(GmdistError, match=r"sbatch refused the job \(No hours left\)"):
            kept.tend(False)


def test_a_running_job_whose_workers_have_gone_is_replaced(keeper, monkeypatch):
    monkeypatch.setattr(slurm_queue, "_SILENCE_SECONDS", 1e-9)
    connected = set()
    with keeper(2, jobs_with_workers=lambda: connected) as kept:
        until(lambda: len(queue("--states=RUNNING")) == 2)
        hung, healthy = queue()
        connected |= {hung, healthy}
        kept.tend(True)
        connected.remove(hung)
        kept.tend(True)
        until(lambda: hung not in queue(), 20)
        assert healthy in queue()
        assert len(queue()) == 2


def test_a_job_that_can_never_start_fails_the_run(keeper):
    with (
        keeper(1, "-p gpu --time=2:00:00") as kept,
        pytest.raises(GmdistError, match=r"never start.*PartitionTimeLimit"),
    ):
        until(lambda: kept.tend(False), 20)


def test_slurm_reads_the_directives_as_gmdist_does(env, tmp_path):
    for number, line in enumerate(CARDS):
        submit(job_script(line, f"echo $CUDA_VISIBLE_DEVICES | tr , ' ' >{tmp_path}/{number}"))
    until(lambda: not queue())
    assert {line: len((tmp_path / str(number)).read_text().split()) for number, line in enumerate(CARDS)} == CARDS


def test_a_job_has_a_worker_on_each_card_and_on_each_other_core(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"interface": "lo", "cores": 4, "memory": "14GB", "job-extra-directives": ["-p gpu --gres=gpu:a100:3"]}
    other = submit(job_script("--gres=gpu:1"))  # so that the job's cards are not the node's first
    with (
        dask.config.set({f"jobqueue.slurm.{name}": value for name, value in settings.items()}),
        slurm_jobs(request := JobRequest.of(1, "cuda"), {}) as jobs,
        Client(jobs.cluster) as client,
    ):
        client.wait_for_workers(4, timeout=90)
        subprocess.run(["scancel", other], check=True)
        seen = client.run(
            lambda dask_worker: (os.environ["CUDA_VISIBLE_DEVICES"], dask_worker.memory_manager.memory_limit)
        )
        assert sorted(seen.values()) == [("", 2e9), ("1", 4e9), ("2", 4e9), ("3", 4e9)]
        assert (len(jobs.cluster.plan), request.gpus) == (4, 3)
        until(lambda: jobs.cluster.jobs_with_workers() == set(queue()), 20)
        client.retire_workers([next(iter(seen))])
        until(lambda: not queue(), 30)  # it does not go on with an idle card


def test_an_array_run_survives_a_cancelled_shard(env, undisturbed, tmp_path):
    subprocess.run(
        [DEPLOY / "array.sh", write_spec(tmp_path, LONGER), tmp_path / "s", "3"], cwd=tmp_path, env=env, check=True
    )
    until(lambda: has_chunks(tmp_path / "s"))
    subprocess.run(["scancel", next(job for job in queue() if "_" in job)], check=True)
    until(lambda: not queue())
    assert sum("drawn:" in path.read_text() for path in tmp_path.glob("slurm-*_*.out")) >= 2
    assert_same_store(tmp_path / "s", undisturbed)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("QUEUE", "nowhere", "cluster: sbatch refused the job"),
        ("JOB_SCRIPT_PROLOGUE", "['exit 1']", "cluster: 4 Slurm jobs ended before a worker connected"),
        ("JOB_EXTRA_DIRECTIVES", "['--gres=gpu:1']", "device: 'cuda' cannot be used here"),
    ],
)
def test_jobs_that_cannot_work_fail_the_run_soon(setting, value, message, env, tmp_path):
    result = cli(
        *on_slurm(write_spec(tmp_path, SMALL)),
        *["--device", "cuda"] * ("gpu" in value),  # so small a sweep would otherwise leave the card alone
        cwd=tmp_path,
        env=env | {f"DASK_JOBQUEUE__SLURM__{setting}": value},
        timeout=90,
    )
    assert result.stderr.splitlines()[-1].startswith(f"error: {message}")
    assert "Traceback" not in result.stderr

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import python, started, until
from tests.specs import LONGER, SMALL, assert_same_store, cli, has_chunks, write_spec

pytestmark = [pytest.mark.cluster, pytest.mark.skipif("GMDIST_TEST_SLURM" not in os.environ, reason="see .ci/slurm")]
DEPLOY = Path(__file__).parents[1] / "deploy"


@pytest.fixture
def env():
    yield os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DASK_JOBQUEUE__SLURM__INTERFACE": "lo",
    }
    until(lambda: not queue(), 40)


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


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
        cwd=tmp_path,
        env=env | {f"DASK_JOBQUEUE__SLURM__{setting}": value},
        timeout=90,
    )
    assert result.stderr.splitlines()[-1].startswith(f"error: {message}")
    assert "Traceback" not in result.stderr

import subprocess
import sys

import pytest

from tests.specs import SMALL, assert_same_store, cli, write_spec


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"seeds": 1}, [], "seeds: unknown key"),
        ({"samples": 4e9, "grid": {"a": list(range(1, 300)), "b": [1, 2]}}, [], "GB free"),
        ({}, ["--cluster", "slrum"], "cluster: "),
        ({}, ["--workers", "0"], "workers: "),
        ({}, ["--store", "s3://key:secret@bucket/x"], "store: a URL"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(change, flags, message, tmp_path):
    spec = write_spec(tmp_path, SMALL | change)
    result = cli("run", spec, *flags, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert "secret" not in result.stderr
    assert list(tmp_path.iterdir()) == [spec]


def test_a_dry_run_states_the_cost_and_writes_nothing(tmp_path):
    result = cli("run", "paper", "--dry-run", cwd=tmp_path)
    assert [line.partition(":")[0] for line in result.stdout.splitlines()] == [
        "store",
        "cells",
        "tasks",
        "disk",
        "time",
    ]
    assert "343, with 17,150,000" in result.stdout
    assert not list(tmp_path.iterdir())


def test_presets_are_listed_and_printed():
    assert "theorem" in cli("presets").stdout
    assert 'init = "pytorch"' in cli("presets", "paper").stdout
    assert "did you mean 'paper'" in cli("presets", "papr").stderr


@pytest.mark.cluster
def test_run_status_and_report_then_the_same_from_a_plain_script(tmp_path):
    spec, store = write_spec(tmp_path, SMALL), tmp_path / "runs/sweep.zarr"
    result = cli("run", spec, "--no-prefect", "--workers", 1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "mmd2" in result.stdout
    assert f"store: {store}" in result.stdout
    assert "left" in result.stderr
    assert "cells: 8 of 8 complete" in cli("status", store).stdout
    assert cli("report", store, "--out", tmp_path / "again").returncode == 0
    assert (tmp_path / "again/index.html").exists()
    assert "no gmdist store" in cli("status", tmp_path / "nothing").stderr

    (tmp_path / "script.py").write_text(
        "import gmdist, os\ngmdist.run('sweep.toml', 'three.zarr', "
        "workers=3)\nassert 'MKL_NUM_THREADS' not in os.environ\n"
    )
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env={"PATH": ""}, check=True, timeout=120)
    assert_same_store(tmp_path / "three.zarr", store)

"""A sweep of modules says how each cell was drawn, and keeps to that."""

import random

import numpy as np
import pytest
import xarray as xr
from torch import nn

import gmdist
from gmdist import GmdistError
from gmdist.sweep.status import status
from tests.specs import cli, draws_of, write_spec
from tests.stores import run_here


def model(width):
    layers = nn.Sequential(nn.Linear(2, width), nn.Dropout(), nn.Linear(width, 1))
    if width == 5 and random.random() < 1e-9:
        layers[0].weight.zero_()
    return layers


SPEC = {"samples": 700, "model": f"{__name__}:model", "inputs": [[1.0, -2.0]], "grid": {"width": [3, 5]}}
LOOP = "loop, since it draws from Python's generator"


def test_each_cell_says_which_ran_and_draws_do_not_depend_on_chunks(tmp_path, monkeypatch):
    whole = run_here(SPEC, tmp_path / "whole").stats
    assert whole.sampled_by.values.tolist() == ["batches", LOOP]
    assert f"sampled by: {LOOP} (1 of 2 cells)" in status(str(tmp_path / "whole")).lines()
    monkeypatch.setattr("gmdist.sweep.planner.fresh_length", lambda *_: 150)
    for samples in (40, 700):
        grown = run_here(SPEC | {"samples": samples}, tmp_path / "grown").stats
    xr.testing.assert_equal(draws_of(tmp_path / "grown"), draws_of(tmp_path / "whole"))
    np.testing.assert_allclose(grown.variance, whole.variance)


def test_a_store_keeps_to_its_way(tmp_path, monkeypatch):
    spec = SPEC | {"samples": 20, "grid": {"width": [3]}}
    run_here(spec, tmp_path / "batches")
    with pytest.raises(GmdistError, match="batches: the spec has False"):
        run_here(spec | {"batches": False}, tmp_path / "batches")
    assert (
        run_here(spec | {"batches": False}, tmp_path / "loop").stats.sampled_by == "loop, since batches are turned off"
    )
    assert run_here(spec, tmp_path / "loop").stats.sampled_by == "loop, since the store was begun with it"
    monkeypatch.setattr("gmdist.sampling.modules.batches.proof.is_worth_replaying", lambda *_: False)
    with pytest.raises(GmdistError, match="the choice between batches and the loop"):
        run_here(spec | {"samples": 40}, tmp_path / "batches")


@pytest.mark.cluster
def test_workers_draw_what_one_process_does_and_the_terminal_says_how(tmp_path, client):
    spec = SPEC | {"samples": 30_000, "grid": {"width": [3, 4, 64]}}
    gmdist.run(spec, tmp_path / "workers", client, report=True)
    run_here(spec, tmp_path / "here")
    xr.testing.assert_equal(draws_of(tmp_path / "workers"), draws_of(tmp_path / "here"))
    planned = cli("run", write_spec(tmp_path, SPEC), "--store", tmp_path / "new", "--dry-run")
    assert f"sampled by: {LOOP} (1 of 2 cells)" in planned.stdout, planned.stderr

"""`keep` in a spec, in a store, and on the way into `summarize`."""

import math

import numpy as np
import pytest
import xarray as xr

import gmdist
from gmdist import GmdistError, Network
from gmdist.summary.draws import unpack
from gmdist.sweep.forecast import worker_bytes
from gmdist.sweep.planner import plan_for
from gmdist.sweep.request import make_request
from tests.specs import draws_of
from tests.stores import run_here

ALL = ("kernel", "ntk", "jacobian_norm")
X = [[1.0, 0.0], [0.6, 0.8], [0.0, 2.0]]
SPEC = {"samples": 100, "inputs": X, "by_layer": True, "network": {"width": 4}, "grid": {"depth": [1, 2]}}


@pytest.mark.cluster
def test_a_store_holds_what_sample_keeps_and_grows(tmp_path):
    run_here(SPEC | {"keep": ["ntk", "jacobian_norm", "kernel"]}, tmp_path / "s")
    run_here(SPEC | {"keep": list(ALL), "samples": 150}, tmp_path / "s")
    for depth in (1, 2):
        ensemble, stored, *_ = unpack(draws_of(tmp_path / "s").sel(depth=depth))
        assert ensemble.keep == ALL
        fresh = gmdist.sample(Network(width=4, depth=depth), 150, inputs=X, by_layer=True, keep=ALL)
        assert set(stored) == set(fresh)
        for name in fresh:
            np.testing.assert_array_equal(stored[name], fresh[name])


@pytest.mark.parametrize(("was", "now"), [([], ["kernel"]), (["ntk"], [])])
def test_a_store_refuses_to_keep_other_things(was, now, tmp_path):
    spec = SPEC | {"samples": 20, "grid": {"depth": [1]}}
    run_here(spec | {"keep": was}, tmp_path / "s")
    before = draws_of(tmp_path / "s")
    with pytest.raises(GmdistError) as error:
        run_here(spec | {"keep": now}, tmp_path / "s")
    assert str(error.value).startswith(f"keep: the spec has {now}, but the store was drawn with {was}; restore it")
    xr.testing.assert_identical(draws_of(tmp_path / "s"), before)


def test_a_selection_of_inputs_takes_its_own_part_of_each_kernel():
    draws = gmdist.sample(Network((4, 4)), 50, inputs=X, keep=ALL)
    for chosen in ([2, 0], 1):
        own = np.atleast_1d(chosen)
        for selection in (draws.isel(input=chosen), draws.isel(input=chosen, input2=chosen)):
            np.testing.assert_array_equal(unpack(selection).draws.ntk, draws.ntk.isel(input=own, input2=own))
    assert unpack(draws.isel(input2=[0])).ensemble.keep == ("jacobian_norm",)
    assert gmdist.summarize(draws.isel(input=1)).variance.notnull().all()


@pytest.mark.parametrize(("inputs", "depth"), [(30, 20), (512, 2)])
def test_large_kernels_waste_few_draws_and_take_bounded_memory(inputs, depth, tmp_path):
    x = np.random.default_rng(0).standard_normal((inputs, 2)).tolist()
    spec = SPEC | {"samples": 800, "inputs": x, "keep": ["kernel"], "grid": {"depth": [depth]}}
    plan = plan_for(make_request(spec, tmp_path / "s"))
    length, block, drawn = plan.layout.geometry.chunk_length, plan.needs[0].block, 0
    for run in (run for runs, _ in plan.sample_tasks(1) for run in runs):
        drawn += block * (math.ceil(run.chunks.stop * length / block) - run.chunks.start * length // block)
    assert drawn <= 2 * 800
    assert 8 * block * inputs**2 * (depth + 2) < worker_bytes(plan) < 2e9

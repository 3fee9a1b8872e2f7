"""Inference on real worker processes, two with a pretend card each and one with none."""

import math
import os
import signal
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import xarray as xr
from distributed import Client

import gmdist
from gmdist import GmdistError, NNGPRegressor
from gmdist.inference import trials
from gmdist.inference.factor import room_needed
from gmdist.inference.model import Model
from gmdist.sweep.experiments.inference import cell as inference_cell
from tests import pretend_cuda
from tests.processes import dask_cluster

pytestmark = pytest.mark.cluster
X = np.random.default_rng(0).standard_normal((150, 4))
Y, TEST = np.sin(X[:, :2]), X[:20] + 0.1
GIVEN = {"depth": 2, "activation": "tanh", "weight_variance": 1.5, "bias_variance": 0.2, "noise": 0.01}


@contextmanager
def workers_that_see(*cards):
    variables = [f"{name}={value}" for name, value in pretend_cuda.environment(cards=2).items()]
    prefixes = [["env", *variables, f"CUDA_VISIBLE_DEVICES={each}"] for each in cards]
    with dask_cluster(prefixes) as (address, _, _), Client(address, set_as_default=False) as client:
        client.wait_for_workers(len(cards), timeout=120)
        yield client


@pytest.fixture(scope="module")
def cluster():
    with workers_that_see("0", "1", "") as client:
        yield client


@pytest.fixture
def mixed(cluster):
    """A hang ends the test, and the client has a card that it must not touch."""

    def give_up(*_):
        pytest.fail("it hangs")

    cluster.run(pretend_cuda.reset)
    before = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(180)
    try:
        with pretend_cuda.pretend_cuda() as used:
            yield cluster
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    assert not used.has_context


def card_usage(client):
    return [used for used in client.run(pretend_cuda.usage).values() if used.has_context]


@pytest.mark.parametrize(("settings", "device"), [(GIVEN, "cuda"), ({"depth": 2}, "auto")])
def test_two_cards_share_a_factor(mixed, settings, device):
    model = NNGPRegressor(**settings, tile_size=25, client=mixed, device=device).fit(X, Y)
    on_cpu = NNGPRegressor(**settings).fit(X, Y)
    for asked in ("return_std", "return_cov"):
        for ours, expected in zip(*(each.predict(TEST, **{asked: True}) for each in (model, on_cpu)), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-7)
    assert model.log_marginal_likelihood() == pytest.approx(on_cpu.log_marginal_likelihood())
    usages = card_usage(mixed)
    assert sorted(card for used in usages for card in used.contexts) == [0, 1]
    assert all(used.operations["linalg_cholesky_ex"] >= 3 for used in usages)


def test_the_budget_of_a_fit_on_two_cards(mixed):
    side, tiles = 6, 21
    NNGPRegressor(**GIVEN | {"activation": "relu"}, tile_size=25, client=mixed, device="cuda").fit(X, Y)
    usages = card_usage(mixed)
    assert sum(used.launches for used in usages) <= 48 * tiles
    assert sum(used.synchronisations for used in usages) <= side
    # A tile crosses to the other card once, or again if Dask has dropped that copy meanwhile.
    assert sum(used.downloads for used in usages) <= 2 * tiles + 4 * side
    assert sum(used.uploads for used in usages) <= 5 * tiles + 6 * side


def test_the_cards_memory_is_what_counts(mixed):
    with pytest.raises(GmdistError, match=r"and 34\.\d+ GB is free"):
        NNGPRegressor(**GIVEN, client=mixed, device="cuda").fit(np.ones((10**5, 1)), np.ones(10**5))


def test_a_device_that_no_worker_has_is_named(mixed):
    with pytest.raises(GmdistError, match=r"device: no worker of the cluster has it.*'cuda:3' cannot be used"):
        NNGPRegressor(**GIVEN, client=mixed, device="cuda:3").fit(X, Y)


def test_auto_is_the_cpu_where_no_worker_has_a_card(client):
    model = NNGPRegressor(**GIVEN, client=client, device="auto").fit(X, Y)
    np.testing.assert_allclose(model.predict(TEST), NNGPRegressor(**GIVEN).fit(X, Y).predict(TEST), atol=1e-12)


def limit_memory(dask_worker, host, card):
    dask_worker.memory_manager.memory_limit = host
    dask_worker.memory_manager.memory_pause_fraction = dask_worker.memory_manager.memory_spill_fraction = False
    pretend_cuda.set_memory(card)
    # Small tiles, so that a small factor can be shared.
    trials.Model, inference_cell.room_needed = partial(Model, tile=50), partial(room_needed, tile=50)


@pytest.fixture(scope="module")
def two_cards():
    with workers_that_see("0", "1") as client:
        yield client


@pytest.mark.parametrize(("host", "card", "spread"), [(10**6, 10**9, False), (10**10, 3_200_000, True)])
def test_a_sweep_spreads_a_factor_only_if_its_card_is_too_small(two_cards, client, tmp_path, host, card, spread):
    spec = {
        "samples": 1,
        "inference": {"data": "digits", "train_size": 500, "validation_size": 50, "test_size": 50, "max_epochs": 1},
        "network": {"depth": 2},
        "grid": {"width": [math.inf] if spread else [8, math.inf]},
    }
    two_cards.run(limit_memory, host=host, card=card)
    two_cards.run(pretend_cuda.reset)
    with pretend_cuda.pretend_cuda() as used:
        ours = gmdist.run(spec, tmp_path / "cards", two_cards, device="cuda")
    assert not used.has_context
    assert sum(each.operations["linalg_cholesky_ex"] > 0 for each in card_usage(two_cards)) == 1 + spread
    names = ["test_accuracy", "test_error", "validation_error", "predicted_variance"]
    xr.testing.assert_allclose(ours[names], gmdist.run(spec, tmp_path / "cpu", client)[names], rtol=1e-4)


def test_a_lost_card_is_named_and_nothing_hangs(mixed):
    """The last test of its cluster."""
    model = NNGPRegressor(**GIVEN, tile_size=25, client=mixed, device="cuda").fit(X, Y)
    worker = next(worker for worker, used in mixed.run(pretend_cuda.usage).items() if used.has_context)
    os.kill(mixed.run(os.getpid, workers=[worker])[worker], signal.SIGKILL)
    with pytest.raises(GmdistError, match=f"lost the GPU worker {worker}"):
        model.predict(TEST, return_std=True)
    assert model.fit(X, Y).score(X, Y) > 0.9

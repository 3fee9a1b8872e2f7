"""The sums of the last hidden layer that low-noise distances need."""

import numpy as np
import pytest
from scipy import stats

import gmdist
from gmdist import Network
from gmdist.sampling.methods.chain.plan import ChainPlan
from gmdist.sampling.observables import SHARE_SUMS
from tests.literal import ACTIVATIONS, draw_law

X = [1.0, -2.0]


@pytest.mark.parametrize(
    ("path", "activation"), [("whole", "relu"), ("whole", "tanh"), ("tiles", "relu"), ("general", "relu")]
)
def test_they_are_those_of_a_literal_layer(path, activation, monkeypatch):
    fields = {"weights": "uniform", "activation": activation}
    if path == "tiles":
        monkeypatch.setattr(ChainPlan, "tile", 64)
    if path == "general":
        fields["layers"] = ["dense", activation, {"layer": "dense", "weight_variance": 1.0}]
    draws = gmdist.sample(Network(width=70, **fields, **({} if path == "general" else {"depth": 1})), 3000, inputs=[X])
    squares = ACTIVATIONS[activation](draw_law(np.random.default_rng(0), "uniform", (3000, 70, 2)) @ X) ** 2
    shares = squares / squares.sum(axis=1, keepdims=True)
    for power, name in enumerate(SHARE_SUMS, 2):
        assert stats.ks_2samp(draws[name].values[:, 0], (shares**power).sum(axis=1)).pvalue > 1e-3


@pytest.mark.parametrize("inputs", [[[1e-120]], [[1e120], [0.0]]])
def test_they_are_free_of_scale_and_zero_for_a_dead_layer(inputs):
    draws = gmdist.sample(Network([10], activation="linear", weights="rademacher"), 16, inputs=inputs)
    for power, name in enumerate(SHARE_SUMS, 1):
        np.testing.assert_allclose(draws[name], np.tile([10.0**-power, 0][: len(inputs)], (16, 1)))


def test_only_networks_that_need_them_keep_them():
    for network in (Network([50]), Network([50], weights="orthogonal"), Network([50, 7], weights="uniform")):
        assert SHARE_SUMS[0] not in gmdist.sample(network, 16)

"""The statistics of bottlenecks, of mixed laws, and of networks that are not chains."""

import math

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import gmdist
from gmdist import GmdistError, Network
from gmdist.theory.tails import Trust, Verdicts
from tests.literal_layers import literal_layers
from tests.summary.test_summary import score, summary

T, WEIGHTS = np.polynomial.hermite_e.hermegauss(30)


def dense(width, **fields):
    return {"layer": "dense", "width": width, **fields}


def transform(y):
    return np.cos(np.outer(T, stats.zscore(y))).mean(axis=1)


def mixture_transform(variances, weights=None):
    scaled = variances / np.average(variances, weights=weights)
    return np.average(np.exp(-np.outer(T * T / 2, scaled)), axis=1, weights=weights)


def mmd2(first, second):
    return WEIGHTS @ (first - second) ** 2 / WEIGHTS.sum()


def test_a_bottleneck_is_its_own_limit_mixture():
    result = summary(Network((math.inf, 2, math.inf), bias_variance=0.1), 100_000, by_layer=True)
    for name in ("variance", "excess_kurtosis", "cov_y2", "cov_z2", "layer_variance", "layer_dead_fraction"):
        assert (abs(result[name] - result[f"{name}_exact"]) < 4 * result[f"{name}_se"]).all(), name
    assert result.mmd2 == pytest.approx(result.mmd2_limit.item(), rel=1e-9)
    assert abs(result.mmd2_mixture) < 1e-20
    assert not result.mmd2_mixture_resolved
    tables = [dense(200), "relu", dense(2), "relu", dense(200), "relu", dense(1)]
    literal = gmdist.mmd_to_gaussian(literal_layers(tables, 8000, [[1.0]], bias_variance=0.1).ravel())
    assert abs(result.mmd2 - literal.mmd2) < 4 * literal.se


def test_infinite_layers_add_exactly_no_spread():
    result = summary(Network((math.inf, 3)), 1000, by_layer=True)
    assert result.cov_y2_exact == result.cov_z2_exact == result.layer_excess_kurtosis_exact[1] == 0
    assert result.cov_y2_samples_needed == math.inf
    assert not result.mmd2_limit_resolved


@pytest.mark.parametrize(
    ("last", "readout", "activation"),
    [
        ("orthogonal", "normal", "square"),
        ("laplace", "normal", "gelu"),
        ("uniform", "normal", "relu"),
        ("normal", "rademacher", "relu"),
        ("uniform", "orthogonal", "gelu"),
    ],
)
def test_the_distances_hold_with_mixed_laws(last, readout, activation):
    layers = [dense(2, weights="rademacher"), "tanh", dense(2, weights=last), activation, dense(1, weights=readout)]
    draws = gmdist.sample(Network(layers=layers), 100_000, inputs=[[1.0, 0.6]])
    result, limit, gaussian = gmdist.summarize(draws), gmdist.limit_mixture(draws), np.exp(-T * T / 2)
    mixture, output = mixture_transform(limit.variances, limit.weights), transform(draws.output.values[:, 0])
    assert result.mmd2 == pytest.approx(mmd2(output, gaussian), rel=0.06)
    if readout == "normal":  # the same transform, with less noise
        output = mixture_transform(draws.readout_variance.values[:, 0])
    assert result.mmd2_mixture == pytest.approx(mmd2(output, mixture), rel=0.04)


@pytest.mark.parametrize(("last", "readout"), [("laplace", "normal"), ("normal", "uniform")])
def test_the_spreads_hold_with_mixed_laws(last, readout):
    hidden, n = [dense(3), "tanh", dense(2, weights=last, bias_variance=0.2)], 200_000
    result = summary(Network(layers=[*hidden, "gelu", dense(1, weights=readout)]), n)
    z, h = (literal_layers(tables, n, [[1.0]])[:, 0] for tables in (hidden, [*hidden, "gelu"]))
    for name, pair in (("cov_z2", z**2), ("cov_y2", 2 * h**2)):
        products = (pair - pair.mean(axis=0)).prod(axis=1)
        assert abs(result[name] - products.mean()) < 4 * np.hypot(result[f"{name}_se"], products.std() / n**0.5)


def test_a_normal_readout_with_no_ending_gets_the_low_noise_distance():
    layers = [{"layer": "conv", "width": 3}, "relu", "global_avg_pool", dense(2)]
    images = np.random.default_rng(0).standard_normal((2, 2, 3, 3))
    draws = gmdist.sample(Network(layers=layers), 20_000, inputs=images)
    result = gmdist.summarize(draws)
    assert not {"mmd2_mixture", "mmd2_limit", "cov_y2", "histogram_mixture"} & set(result)
    literal = gmdist.mmd_to_gaussian(literal_layers(layers, 20_000, images)[:, 1, 0])
    one = gmdist.summarize(draws.isel(input=1, unit=0))
    assert abs(one.mmd2 - literal.mmd2) < 4 * literal.se
    assert one.mmd2_se < literal.se / 2
    assert one.mmd2_reliable
    xr.testing.assert_allclose(one.mmd2, result.mmd2.isel(input=1, unit=0, drop=True))
    with pytest.raises(GmdistError, match="ends in dense, activation, dense"):
        gmdist.limit_mixture(draws.isel(input=0))


def test_the_positions_of_a_last_convolution_are_correlated():
    layers, x = [{"layer": "conv", "width": 4}, "relu", {"layer": "conv", "width": 1}], np.ones((1, 1, 4))
    result, literal = summary(Network(layers=layers), 20_000, inputs=x), literal_layers(layers, 20_000, x)[:, 0]
    assert "unit_covariance_exact" not in result
    assert result.unit_covariance_resolved
    assert abs(score(result, "unit_covariance", np.cov(literal.T)[np.triu_indices(4, 1)].mean())) < 4 * 2**0.5


def test_a_layer_that_no_activation_follows_has_no_dead_fraction():
    result = summary(Network(layers=[dense(5), dense(5), "relu", dense(1)]), 2000, by_layer=True)
    first, second = result.isel(layer=0), result.isel(layer=1)
    assert np.isnan(first.layer_dead_fraction)
    assert not first.layer_dead_fraction_resolved | first.layer_dead_fraction_reliable
    assert abs(score(second, "layer_dead_fraction", 0.5)) < 4
    assert result.note.item() == "layer_dead_fraction: no activation directly follows some layers"


def test_a_layered_network_must_pass_both_theory_and_its_own_sample(monkeypatch):
    def reliable(depth, verdict):
        trust = Trust(verdict, verdict)
        found = [Verdicts(trust, trust, trust, trust, [trust] * (depth + 2), [])]
        monkeypatch.setattr("gmdist.summary.verdicts.tail_verdicts", lambda *_: None if verdict is None else found)
        network = Network(layers=[dense(50), *[dense(2)] * depth, dense(50), "relu", dense(1)])
        result = summary(network, 3000, by_layer=True).isel(layer=-1)
        return {bool(result[f"{name}_reliable"]) for name in ("variance", "mmd2", "cov_y2", "layer_variance")}

    assert reliable(0, True) == reliable(0, None) == {True}
    assert reliable(0, False) == reliable(12, True) == reliable(12, None) == {False}

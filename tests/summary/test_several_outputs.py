"""Each output has its own statistics, and together they have a joint law."""

import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import gmdist
from gmdist import GmdistError, Network
from gmdist.stats.covariance import mean_pair_covariance, pair_sums
from gmdist.stats.jackknife import folds_of
from gmdist.stats.mixture import GaussianMixture, JointGaussianMixture
from gmdist.summary.declaration import DECLARED
from gmdist.sweep.request import make_request
from gmdist.sweep.spec.grid import points
from tests.literal_layers import literal_layers
from tests.summary.test_summary import score, summary

INPUTS = [[1.0, 0.5], [-1.0, 2.0]]
SHARED = ["cov_y2", "cov_z2", "mixing_cv2", "mmd2_limit", "histogram_mixture", "layer_variance"]


def mean_off_the_diagonal(x):
    return np.cov(x.T)[np.triu_indices(x.shape[1], 1)].mean()


@pytest.mark.parametrize("weights", ["normal", "uniform"])
def test_each_output_has_the_statistics_that_it_has_alone(weights):
    draws = gmdist.sample(Network((4, 5), outputs=3, weights=weights), 2000, inputs=INPUTS, by_layer=True)
    whole = gmdist.summarize(draws)
    assert whole.mmd2.dims == whole.mmd2_mixture.dims == ("input", "unit")
    assert whole.covariance.dims == ("input", "unit", "input2")
    assert not any("unit" in whole[name].dims for name in SHARED)
    np.testing.assert_allclose(whole.variance, draws.output.var("sample", ddof=1), rtol=1e-12)
    np.testing.assert_allclose(whole.covariance[:, 2], np.cov(draws.output.values[:, :, 2].T), rtol=1e-12)
    for choice in ({"unit": 2}, {"input": 1}, {"unit": [2, 0]}, {"unit": 1, "input": 0}):
        part = gmdist.summarize(draws.isel(choice))
        names = [name for name in part if not name.startswith(("mmd2_joint", "unit_", "note"))]
        expected = whole.isel(choice).reset_coords(drop=True)
        xr.testing.assert_allclose(part[names].reset_coords(drop=True), expected[names], rtol=1e-5)


def test_sections_of_units_and_pieces_merge_to_the_whole(monkeypatch):
    networks = [Network((4, 5), outputs=5, weights=weights) for weights in ("normal", "orthogonal")]
    all_draws = [gmdist.sample(network, 2000, inputs=INPUTS, by_layer=True) for network in networks]
    wholes = [gmdist.summarize(draws).drop_vars("note") for draws in all_draws]
    monkeypatch.setattr("gmdist.summary.sections.MOST_SAMPLES", 1000)
    monkeypatch.setattr("gmdist.summary.passes._COLUMNS_PER_SECTION", 2)
    for draws, whole in zip(all_draws, wholes, strict=True):
        xr.testing.assert_allclose(gmdist.summarize(draws).drop_vars("note"), whole, rtol=1e-6, atol=1e-12)


@given(st.integers(0, 10**6), st.integers(2, 6))
@settings(max_examples=20)
def test_the_pooled_covariance_is_the_mean_over_pairs_whatever_the_order_and_offsets(seed, k):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((200, k)) + rng.standard_normal((200, 1))
    moved = x[:, rng.permutation(k)] + rng.standard_normal(k)
    plain, other = (mean_pair_covariance(pair_sums(each, folds_of(0, 200))) for each in (x, moved))
    assert plain.value == pytest.approx(mean_off_the_diagonal(x))
    assert other[:2] == pytest.approx(plain[:2])


def test_outputs_are_uncorrelated_but_dependent():
    fields, n = {"weights": "uniform", "bias_variance": 0.2}, 100_000
    draws = gmdist.sample(Network((8, 6), outputs=4, **fields), n, inputs=INPUTS[:1])
    result, y = gmdist.summarize(draws), draws.output.values[:, 0]
    assert result.unit_covariance == pytest.approx(mean_off_the_diagonal(y))
    assert result.unit_square_covariance == pytest.approx(mean_off_the_diagonal(y**2))
    assert result.unit_covariance_exact == 0
    assert not result.unit_covariance_resolved
    assert result.unit_square_covariance_resolved & result.unit_square_covariance_reliable
    assert abs(score(result, "unit_square_covariance", result.unit_square_covariance_exact)) < 4
    tables = [{"layer": "dense", "width": 8}, "relu", {"layer": "dense", "width": 6}, "relu"]
    literal = literal_layers([*tables, {"layer": "dense", "width": 4}], n, INPUTS[:1], **fields)[:, 0]
    assert abs(mean_off_the_diagonal(literal**2) - result.unit_square_covariance_exact) < (
        4 * result.unit_square_covariance_se
    )


def test_the_errors_of_the_pooled_covariances_cover_the_truth(monkeypatch):
    names = ("unit_covariance", "unit_square_covariance")
    monkeypatch.setattr("gmdist.summary.variables.DECLARED", {name: DECLARED[name] for name in names})
    draws = gmdist.sample(Network((100, 100), outputs=3), 400_000).isel(input=0)
    parts = [gmdist.summarize(draws.isel(sample=slice(start, start + 5000))) for start in range(0, 400_000, 5000)]
    for name in names:
        assert all(part[f"{name}_reliable"] for part in parts)
        assert 0.8 < np.std([score(part, name, part[f"{name}_exact"]) for part in parts]) < 1.25


@pytest.mark.parametrize("inputs", [INPUTS, INPUTS[:1]])
def test_the_joint_distance_is_to_independent_copies_of_the_nngp(inputs):
    network = Network((3, 3), outputs=3, bias_variance=0.1)
    draws = gmdist.sample(network, 1000, inputs=inputs)
    result, cov = gmdist.summarize(draws), np.kron(gmdist.nngp_kernel(network, inputs), np.eye(3))
    assert result.mmd2_joint_bandwidth == pytest.approx(np.trace(cov) ** 0.5)
    direct = gmdist.mmd_to_gaussian(draws.output.values.reshape(1000, -1), cov=cov, bandwidth=np.trace(cov) ** 0.5)
    assert result.mmd2_joint == pytest.approx(direct.mmd2, rel=1e-9)
    assert result.mmd2_joint_resolved
    assert not summary(
        Network(width=2000, depth=2, outputs=3, bias_variance=0.1), 1000, inputs=inputs
    ).mmd2_joint_resolved


def test_the_joint_mixture_is_what_a_wide_last_layer_gives():
    fields, n = {"biases": "rademacher", "bias_variance": 0.05}, 20_000
    joint = gmdist.limit_mixture(gmdist.sample(Network((2, 3), outputs=2, **fields), 100_000))
    tables = [{"layer": "dense", "width": 2}, "relu", {"layer": "dense", "width": 150}, "relu"]
    literal = literal_layers([*tables, {"layer": "dense", "width": 2}], n, [[1.0]], **fields)[:, 0]
    corners = np.array(list(itertools.product([-1.5, -0.5, 0.5, 1.5], repeat=2)))
    for y in (literal, joint.sample(n, rng=0)):
        np.testing.assert_allclose(joint.cdf(corners), (y[:, None] <= corners).all(axis=2).mean(axis=0), atol=0.012)
        np.testing.assert_allclose(joint.sf(corners), (y[:, None] > corners).all(axis=2).mean(axis=0), atol=0.012)
    assert np.abs(joint.cdf(corners) - joint.marginal.cdf(corners).prod(axis=1)).max() > 0.012  # not independent


def test_the_joint_density():
    one = GaussianMixture(np.array([0, 0.5, 3.0]), np.array([0.2, 0.5, 0.3]), np.array([-1.0, 1.0]), np.full(2, 0.5))
    joint = JointGaussianMixture(one, 2)
    assert integrate.quad(lambda x: joint.pdf([0.7, x]), -20, 20)[0] == pytest.approx(one.pdf(0.7))
    assert joint.cdf([0.7, np.inf]) == pytest.approx(one.cdf(0.7))
    many = JointGaussianMixture(GaussianMixture(np.array([9.0]), np.ones(1)), 1000)
    x = many.sample((2, 3), rng=0)
    np.testing.assert_allclose(many.logpdf(x), stats.norm(0, 3).logpdf(x).sum(axis=-1))
    with pytest.raises(GmdistError, match=r"all 2 outputs.*marginal"):
        joint.cdf(1.0)


def test_too_many_columns_are_refused():
    with pytest.raises(GmdistError, match="past the limit of 2,048"):
        summary(Network([2], outputs=1025), 10, inputs=INPUTS)


def test_a_grid_may_vary_the_outputs(tmp_path):
    (path := tmp_path / "spec.toml").write_text("samples = 500\n[network]\nwidths = [4, 4]\n[grid]\noutputs = [1, 3]\n")
    experiment = make_request(path).experiment
    results = []
    for cell in map(experiment.cell, points(experiment.axes)):
        draws = cell.draw(range(500), "cpu", 1)
        results.append(cell.second_pass(cell.first_pass().over_arrays(draws)).over_arrays(draws))
    result = experiment.assemble(results, {"outputs": [1, 3]})
    assert result.variance.notnull().values.tolist() == [[True, False, False], [True, True, True]]
    assert result.unit_covariance.notnull().values.tolist() == [False, True]
    assert result.cov_y2.dims == ("outputs",)

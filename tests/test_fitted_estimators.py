"""The estimators when they fit what the user leaves out."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.model_selection import cross_val_score

from benchmarks.estimators import cross_validated, data_sets, tuned_gp
from gmdist import GmdistError, NNGPClassifier, NNGPRegressor, nngp_kernel

GIVEN = {"weight_variance": 1.5, "bias_variance": 0.3, "noise": 900.0}
SUBSETS = [names for count in range(3) for names in itertools.combinations(GIVEN, count)]


def noisy(n, seed=0, features=2, noise=0.2):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, features))
    return x, np.sin(2 * x[:, 0]) + x[:, -1] + noise * rng.standard_normal(n)


def coverage(model, x, y):
    mean, std = model.predict(x, return_std=True)
    return np.mean(abs(y - mean) < 1.96 * std)


@pytest.mark.parametrize(("columns", "least"), [(slice(None), 0.49), (slice(2, 4), 0.37), (slice(2), 0.0)])
def test_diabetes(columns, least):
    x, y = load_diabetes(return_X_y=True)
    r2, covered, _ = cross_validated(NNGPRegressor(), x[:, columns], y)
    assert r2 > least
    assert 0.93 < covered < 0.98


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", data_sets())
def test_it_matches_a_tuned_gp(name):
    x, y = data_sets()[name]
    r2, covered, _ = cross_validated(NNGPRegressor(), x, y)
    assert r2 > cross_validated(tuned_gp(x.shape[1]), x, y)[0] - 0.02
    assert 0.92 < covered < 0.98


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_sine_of_one_feature_near_the_origin_or_far(offset):
    x = np.linspace(0, 2 * np.pi, 50)[:, None]
    mean, std = NNGPRegressor().fit(x + offset, np.sin(x[:, 0])).predict([[3.0 + offset]], return_std=True)
    assert abs(mean - np.sin(3)) < min(2 * std, 1e-3)


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_the_classifier_on_columns_of_mixed_units(load):
    assert cross_val_score(NNGPClassifier(), *load(return_X_y=True), cv=3).mean() > 0.95


@settings(max_examples=15)
@given(st.integers(0, 99), st.lists(st.floats(-60, 60), min_size=3, max_size=3), st.floats(-1e3, 1e3), st.booleans())
def test_units_offsets_and_order_change_nothing(seed, powers, offset, subsample):
    x, y = noisy(50, seed, 3)
    x, y, order = x * [1, 3, 0.5], np.c_[y, y**2], np.random.default_rng(seed).permutation(40)
    x_unit, y_units = 10 ** powers[0], 10 ** np.array(powers[1:]) * [1, -1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gmdist.inference.model.MOST_ROWS", 25 if subsample else 1000)
        mean, std = NNGPRegressor().fit(x[:40], y[:40]).predict(x[40:], return_std=True)
        moved = x[:, ::-1] * x_unit + offset * x_unit
        other = NNGPRegressor().fit(moved[order], (y[order] + offset) * y_units).predict(moved[40:], return_std=True)
    np.testing.assert_allclose(other[0] / y_units - offset, mean, atol=1e-5)
    np.testing.assert_allclose(other[1] / abs(y_units), std, rtol=1e-5)


@pytest.mark.parametrize("names", SUBSETS)
def test_what_is_given_is_kept_and_the_attributes_are_the_model(names):
    x, y = noisy(360)
    x, y = x + 0.5, 5000 + 150 * y
    model = NNGPRegressor(**{name: GIVEN[name] for name in names}).fit(x[:60], y[:60])
    used = vars(model.network_) | {"noise": model.noise_}
    assert [name for name in GIVEN if used[name] == GIVEN[name]] == list(names)
    assert model.score(x[60:], y[60:]) > 0.85
    assert coverage(model, x[60:], y[60:]) > 0.88

    k = model.y_scale_**2 * nngp_kernel(model.network_, (x - model.x_offset_) / model.x_scale_)
    train, centred = k[:60, :60] + model.noise_ * np.eye(60), y[:60] - model.y_offset_
    np.testing.assert_allclose(model.predict(x), model.y_offset_ + k[:, :60] @ np.linalg.solve(train, centred))
    assert model.log_marginal_likelihood() == pytest.approx(stats.multivariate_normal(cov=train).logpdf(centred))


def test_optimize_with_targets_in_the_thousands():
    x, y = noisy(200)
    model = NNGPRegressor(depth=2, optimize=True).fit(x[:100], 5000 + 1000 * y[:100])
    assert model.score(x[100:], 5000 + 1000 * y[100:]) > 0.9
    assert model.noise_**0.5 == pytest.approx(200, rel=0.3)


def test_spreads_include_the_noise_unless_told_not_to():
    x, y = noisy(300)
    model, test = NNGPRegressor().fit(x, np.c_[y, 10 * y]), x[:4]
    variance, of_function = (model.predict(test, True, include_noise=each)[1] ** 2 for each in (None, False))
    np.testing.assert_allclose(variance - of_function, np.tile(model.noise_, (4, 1)), rtol=0.03)
    np.testing.assert_allclose(model.predict(test, return_cov=True)[1].diagonal().T, variance)
    np.testing.assert_allclose(model.sample_y(test, 4000).var(axis=-1), variance, rtol=0.1)


@pytest.mark.parametrize("n", [2, 3, 6, 15])
def test_intervals_cover_with_few_rows(n):
    sets = (noisy(n + 30, seed, noise=1.0) for seed in range(40))
    assert np.mean([coverage(NNGPRegressor().fit(x[:n], y[:n]), x[n:], y[n:]) for x, y in sets]) > 0.9


def test_copies_of_rows_do_not_pass_for_proof_of_no_noise():
    x, y = noisy(80, noise=0.5)
    rows = np.r_[:60, np.random.default_rng(0).integers(0, 60, 200)]
    once, copied = (NNGPRegressor().fit(x[each], y[each]).predict(x, True) for each in (slice(60), rows))
    np.testing.assert_allclose(copied, once)


def test_discrete_inputs_that_always_agree_have_no_noise():
    x = np.random.default_rng(0).integers(0, 2, (150, 4))
    assert NNGPRegressor().fit(x, x.sum(axis=1) % 2).score(x, x.sum(axis=1) % 2) > 0.999


def test_repeated_readings_measure_the_noise():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (300, 2))
    y = (x[:, 0] ^ x[:, 1]) ^ (rng.random(300) < 0.1)
    assert NNGPRegressor().fit(x, y).noise_ == pytest.approx(0.09, rel=0.3)


@pytest.mark.parametrize("settings", [{}, {"noise": 0.0}, {"noise": 0.1}])
def test_constant_targets_and_constant_inputs(settings):
    x, y = noisy(30)
    np.testing.assert_allclose(NNGPRegressor(**settings).fit(x, np.full(30, 0.1)).predict(x + 1), 0.1)
    np.testing.assert_allclose(NNGPRegressor(**settings).fit(x, np.c_[y, 0 * y]).predict(x + 1)[:, 1], 0)
    np.testing.assert_allclose(NNGPRegressor(**settings).fit(0 * x, 0 * y + 7).predict(x), 7)
    if settings.get("noise") != 0:
        np.testing.assert_allclose(NNGPRegressor(**settings).fit(0 * x + 3, y).predict([[3, 3]]), y.mean(), atol=1e-3)


def test_one_row_is_refused():
    with pytest.raises(GmdistError, match="nothing can be fitted to 1 sample"):
        NNGPRegressor().fit([[1.0]], [2.0])


@pytest.mark.parametrize(
    ("activation", "depth"), [("tanh", 3), ("silu", 2), ("gelu", 10), ("erf", 1), ("square", 3), ("relu", 50)]
)
def test_other_activations_and_depths(activation, depth):
    results = []
    for seed in range(4):
        x, y = noisy(300, seed)
        x, y = 1e4 * x[(inside := abs(x).max(axis=1) < 2)], y[inside]  # a polynomial cannot extrapolate
        model = NNGPRegressor(depth, activation).fit(x[:90], y[:90])
        results.append((model.score(x[90:], y[90:]), coverage(model, x[90:], y[90:])))
    assert (np.mean(results, axis=0) > [0.9, 0.91]).all()

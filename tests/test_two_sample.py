import tracemalloc

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import gmdist
from gmdist import GmdistError, mmd
from gmdist.stats import pairs, pooled_null
from tests.test_mmd import SHAPES


def double_sums(x, y, bandwidth):
    x, y = (np.reshape(each, (len(each), -1)) for each in (x, y))
    (n, m), (xx, yy, xy) = (
        (len(x), len(y)),
        (np.exp(-cdist(a, b, "sqeuclidean") / 2 / bandwidth**2).sum() for a, b in ((x, x), (y, y), (x, y))),
    )
    return (xx - n) / n / (n - 1) + (yy - m) / m / (m - 1) - 2 * xy / n / m, xx / n**2 + yy / m**2 - 2 * xy / n / m


@given(
    st.sampled_from(list(SHAPES)),
    st.sampled_from(list(SHAPES)),
    st.integers(4, 200),
    st.integers(4, 200),
    st.integers(1, 3),
    st.floats(0.05, 20),
)
def test_it_equals_the_double_sum(left, right, n, m, columns, bandwidth):
    rng = np.random.default_rng(n)
    x, y = (
        np.stack([SHAPES[shape](rng, size) for _ in range(columns)], axis=1) for shape, size in ((left, n), (right, m))
    )
    result = mmd(x, y, bandwidth)
    assert (result.mmd2, result.biased) == pytest.approx(double_sums(x, y, bandwidth), abs=1e-10)


@pytest.mark.parametrize(
    ("n", "m", "columns", "scale"),
    [(15, 40, 1, 1), (600, 900, 1, 1), (600, 500, 1, 0.02), (300, 250, 3, 1), (400, 400, 2, None)],
)
def test_p_values_are_uniform_and_errors_are_right_under_the_null(n, m, columns, scale, monkeypatch):
    monkeypatch.setattr(pooled_null, "PERMUTE_BELOW", 100)
    monkeypatch.setattr(pooled_null, "_SUBSAMPLE", 300)
    if scale is None:  # in groups
        monkeypatch.setattr(pairs, "ALL_PAIRS_UP_TO", 10)
        monkeypatch.setattr(pairs, "_MIN_GROUP", 100)
    rng = np.random.default_rng(0)
    results = [
        mmd(rng.exponential(size=(n, columns)), rng.exponential(size=(m, columns)), scale or 1) for _ in range(300)
    ]
    values, errors, p = np.array([(each.mmd2, each.se, each.p_value) for each in results]).T
    assert stats.kstest(p, "uniform").pvalue > 1e-3
    assert abs(values.mean()) < 3.5 * values.std() / 300**0.5
    assert 0.8 < np.sqrt(np.mean(errors**2)) / values.std() < 2


@pytest.mark.parametrize("columns", [1, 2])
def test_error_bars_cover_the_truth(columns, monkeypatch):
    monkeypatch.setattr(pooled_null, "PERMUTE_BELOW", 100)
    monkeypatch.setattr(pooled_null, "_SUBSAMPLE", 100)
    rng, truth = np.random.default_rng(1), 2 * 3 ** (-columns / 2) * (1 - np.exp(-columns / 6))
    results = [mmd(rng.normal(0, 1, (200, columns)), rng.normal(1, 1, (700, columns)), 1) for _ in range(300)]
    assert 0.91 < np.mean([abs(each.mmd2 - truth) < 1.96 * each.se for each in results]) < 0.98


def test_the_median_ignores_ties():
    draws = gmdist.sample(gmdist.Network(width=1, depth=3), 1000).output.values
    result, distances = mmd(draws[:500], draws[500:]), pdist(draws)
    assert result.bandwidth == pytest.approx(np.median(distances[distances > 0]))
    assert np.isfinite([result.mmd2, result.se]).all()
    assert mmd(np.r_[np.zeros(10**5), 3], np.zeros(10**5)).bandwidth == 3
    assert mmd([1, 1, 1], [1, 1]).p_value == 1


@pytest.mark.parametrize("n", [30, 5000])
def test_distant_samples_get_a_small_p_value_that_is_never_zero(n):
    x, y = np.random.default_rng(2).normal([[0], [5]], 1, (2, n))
    assert 0 < mmd(x, y).p_value <= 0.001


@pytest.mark.parametrize("columns", [1, 3])
def test_shifted_float32_samples_give_the_float64_result(columns):
    x, y = (np.random.default_rng(3).standard_normal((2, 600, columns)) + 1e4).astype(np.float32)
    assert mmd(x, y) == mmd(x.astype(float), da.from_array(y.astype(float), 100))
    assert mmd(x, y, 1).mmd2 == pytest.approx(double_sums(x.astype(float), y.astype(float), 1)[0], abs=1e-11)


def test_a_dask_array_is_never_loaded_whole():
    x = da.random.default_rng(0).standard_normal(16 * 10**6, chunks=10**6)
    tracemalloc.start()
    result = mmd(x, [0.0, 1, -1, 0.3]), gmdist.mmd_to_gaussian(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(each.p_value for each in result) > 0.01
    assert peak < x.nbytes


@pytest.mark.cluster
def test_a_million_samples_in_two_dimensions_take_bounded_memory():
    x = np.random.default_rng(4).uniform(size=(10**6, 2))
    tracemalloc.start()
    result = gmdist.mmd_to_gaussian(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.mmd2 > 50 * result.se
    assert peak < 200e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1, np.inf]), r"y\[1\] is inf"),
        (([1, 2], [[1, 2], [3, 4]]), "y: has 2 columns"),
        (([1, 2], [1, 2], "mean"), "bandwidth: "),
    ],
)
def test_bad_samples_are_named(arguments, message):
    with pytest.raises(GmdistError, match=message):
        mmd(*arguments)

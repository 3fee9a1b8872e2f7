import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm

from gmdist.inference.preprocessing import Zca, standardise_rows


def images(count, seed=0):
    """Neighbouring pixels are alike."""
    return np.random.default_rng(seed).normal(size=(count, 12)).cumsum(axis=1)


@pytest.mark.parametrize("count", [5, 12, 60])
def test_zca_is_its_formula_with_fewer_or_more_images_than_pixels(count):
    train, other = images(count), images(7, seed=1)
    covariance = np.cov(standardise_rows(train).T, bias=True)
    whitening = np.linalg.inv(sqrtm(covariance + 0.3 * np.trace(covariance) / 12 * np.eye(12)))
    expected = (standardise_rows(other) - standardise_rows(train).mean(axis=0)) @ whitening
    np.testing.assert_allclose(Zca(train, 0.3)(other), standardise_rows(expected), atol=1e-10)


@given(st.integers(3, 30), st.floats(1e-6, 1e6), st.floats(-100, 100), st.integers(0, 99))
def test_zca_ignores_units_offsets_duplicates_and_order(count, unit, offset, seed):
    train, other, rng = images(count, seed), images(4, seed + 1), np.random.default_rng(seed)
    pixels, twice = rng.permutation(12), rng.permutation(np.r_[train, train])
    changed = Zca(unit * (twice[:, pixels] + offset), 0.1)(unit * (other[:, pixels] + offset))
    np.testing.assert_allclose(changed, Zca(train, 0.1)(other)[:, pixels], atol=1e-8)


def test_zca_of_blank_or_equal_images_is_finite():
    for train in (np.zeros((3, 12)), np.tile(images(1), (20, 1))):
        assert np.isfinite(Zca(train, 0.1)(np.r_[train, images(2)])).all()

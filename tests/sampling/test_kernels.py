"""Each network's own kernel, at the output and by layer."""

from math import inf

import numpy as np
import pytest
from scipy import stats

import gmdist
from gmdist import GmdistError, Network
from gmdist.network.inputs import as_inputs
from gmdist.sampling.cost import seconds_per_network
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.methods.choice import method_for
from tests.network.test_layers import conv, dense, inputs, residual
from tests.pretend_cuda import pretend_cuda
from tests.pretend_triton import pretend_triton

POOL = {"layer": "avg_pool", "size": 2}


def diagonal(kernels):
    return np.einsum("nii...->ni...", kernels.values)


@pytest.mark.parametrize(
    ("network", "x"),
    [
        (Network((10**9, 50), bias_variance=0.1), [[1.0]]),
        (Network((5, 6, 7), weights="uniform", activation="tanh", bias_variance=0.1), "normal"),
        (Network((5, 9000), bias_variance=0.1), inputs(2, 3)),
        (Network((7, 9), activation="tanh"), inputs(40, 3)),
        (Network((20, 9), weights="orthogonal", outputs=2), inputs(3, 30)),
        (Network((inf, 2, inf), bias_variance=0.1), inputs(3, 2)),
        (Network(layers=[conv(3), "relu", "flatten", dense(4), "tanh", dense(1)], init="pytorch"), inputs(2, 2, 4)),
    ],
)
def test_it_changes_no_draw_and_has_the_variances_on_its_diagonal(network, x):
    plain = gmdist.sample(network, 40, inputs=x, by_layer=True)
    kept = gmdist.sample(network, 40, inputs=x, by_layer=True, keep=["kernel"])
    assert set(kept) - set(plain) == {"kernel", "preactivation_kernel", "layer_kernel"}
    assert all(kept[name].equals(plain[name]) for name in plain)
    np.testing.assert_allclose(diagonal(kept.preactivation_kernel), plain.preactivation_variance, rtol=1e-12)
    np.testing.assert_array_equal(kept.layer_kernel[..., -1], kept.preactivation_kernel)
    np.testing.assert_allclose(kept.kernel, kept.kernel.values.swapaxes(1, 2), rtol=1e-12)
    if "readout_variance" in plain:
        bias = network.layers[-1].bias_variance
        np.testing.assert_allclose(diagonal(kept.kernel), plain.readout_variance + bias, rtol=1e-12)
    alone = gmdist.sample(network, 40, inputs=x, keep="kernel")
    assert alone.kernel.equals(kept.kernel) and alone.preactivation_kernel.equals(kept.preactivation_kernel)


@pytest.mark.parametrize(
    ("network", "x"),
    [
        (Network((3, 4), activation="tanh", bias_variance=0.1), inputs(3, 3)),
        (Network((inf, 2, inf), bias_variance=0.1), inputs(3, 2)),
        (Network(layers=[conv(2), "tanh", conv(1, stride=2), "global_avg_pool"], bias_variance=0.1), inputs(3, 2, 5)),
    ],
)
def test_the_outputs_are_gaussian_with_this_covariance(network, x):
    draws = gmdist.sample(network, 3000, inputs=x, keep=["kernel"])
    values, vectors = np.linalg.eigh(draws.kernel.values)
    whitened = np.einsum("nij,ni->nj", vectors, draws.output.values) / np.sqrt(np.maximum(values, 1e-300))
    is_resolved = values > 1e-7 * values[:, -1:]
    assert stats.kstest(whitened[is_resolved], "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    ("tables", "shape"),
    [
        ([dense(300), "relu", dense(300), "tanh", dense(2)], (3, 4)),
        ([dense(300), residual("relu", dense(300), repeat=2), "layer_norm"], (2, 4)),
        ([conv(60, stride=2), "relu", conv(60, padding="circular"), "relu", conv(2), POOL, "flatten"], (2, 2, 8)),
        ([conv(60, padding="valid"), "relu", dense(60), "relu", conv(1, size=2)], (2, 2, 4, 3)),
    ],
)
def test_wide_layers_have_the_limit_s_kernels(tables, shape):
    network, x = Network(layers=tables, bias_variance=0.2), inputs(*shape)
    draws = gmdist.sample(network, 320, inputs=x, by_layer=True, keep=["kernel"]).mean("sample")
    found = np.concatenate([np.moveaxis(draws.layer_kernel.values, -1, 0), draws.kernel.values[None]])
    expected = gmdist.nngp_kernel(network, x, by_layer=True)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
    assert (np.abs(found - expected).max((1, 2)) < 0.04 * expected.max((1, 2))).all()


def test_multiples_of_an_input_scale_its_kernel_exactly():
    x = inputs(2, 3)
    draws = gmdist.sample(Network((6, 6)), 20, inputs=[x[0], x[1], 2 * x[0]], keep=["kernel"], by_layer=True)
    for name in ("kernel", "layer_kernel"):
        values = draws[name].values
        np.testing.assert_array_equal(values[:, 2], 2 * values[:, 0])
        np.testing.assert_array_equal(values, values.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("layers", "card"),
    [
        ([dense(4), "tanh"], pretend_cuda),
        pytest.param([dense(4), "tanh"], pretend_triton, marks=pytest.mark.cluster),
        ([conv(2), "flatten", dense(4), "tanh"], pretend_cuda),
    ],
)
def test_a_card_keeps_it(layers, card):
    network, x = Network(layers=[*layers, dense(1)]), inputs(2, 2, 3) if len(layers) > 2 else inputs(2, 3)
    with card():
        draws = gmdist.sample(network, 16, inputs=x, keep=["kernel"], by_layer=True, device="cuda")
    np.testing.assert_allclose(diagonal(draws.kernel), draws.readout_variance, rtol=1e-9)
    np.testing.assert_allclose(draws.layer_kernel[0, ..., 0], gmdist.nngp_kernel(network, x, by_layer=True)[0], 1e-5)


@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        (["kernels"], "did you mean 'kernel'"),
        (True, "must be a list"),
        (None, "must be a list"),
        ([1], "must be a list"),
    ],
)
def test_other_names_are_refused(keep, cause):
    with pytest.raises(GmdistError, match=f"keep: .*{cause}"):
        gmdist.sample(Network((2,)), 10, keep=keep)


def test_a_block_s_kernels_take_bounded_memory_and_count_in_its_cost():
    network, x = Network((2, 2)), as_inputs(inputs(512, 2))
    plain, kept = (method_for(Ensemble(network, x, 0, keep=keep)) for keep in ((), ("kernel",)))
    assert kept.blocks("cpu").size == 16 < plain.blocks("cpu").size
    assert seconds_per_network(kept) > 10 * seconds_per_network(plain)

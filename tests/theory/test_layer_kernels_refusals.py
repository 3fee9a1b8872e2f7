"""Networks for which the rules do not hold are refused, with the layer and the cause. Their near relations are not."""

import numpy as np
import pandas as pd
import pytest
import torch

from gmdist import GmdistError, Network, nngp_kernel, ntk_kernel
from tests.theory.test_layer_kernels import ATTENTION, FLATTENED, POOLED, assert_follows_the_rules, normal

X = normal(3, 2, 4)


def residual(*branch, **fields):
    return {"layer": "residual", "branch": list(branch), **fields}


def conv(**fields):
    return {"layer": "conv", **fields}


def refusal(function, *arguments, **options):
    with pytest.raises(GmdistError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


REFUSED = {
    "two activations": (["conv", "relu", "tanh"], "layers[2]", "Gaussian"),
    "a pool between them": (["conv", "tanh", "avg_pool", "relu"], "layers[3]", "Gaussian"),
    "a norm between them": (["conv", "tanh", "layer_norm", "relu"], "layers[3]", "Gaussian"),
    "the second in a branch": (["conv", "relu", residual("relu", "conv")], "layers[2].branch[0]", "Gaussian"),
    "the second in a skip": (["conv", "erf", residual("conv", skip=["relu"])], "layers[2].skip[0]", "Gaussian"),
    "both in a nested branch": (
        ["conv", residual("conv", residual("relu", "abs", "conv"))],
        "layers[1].branch[1].branch[1]",
        "Gaussian",
    ),
    "a sum that is not Gaussian": (["conv", residual("conv", "tanh"), "relu"], "layers[2]", "Gaussian"),
    "only when it repeats": (["conv", residual("relu", "conv", "tanh", repeat=2)], "layers[1].branch[0]", "Gaussian"),
    "uniform first weights": ([conv(weights="uniform"), "relu"], "layers[1]", "Gaussian"),
    "uniform first weights in a skip": (
        [residual("conv", skip=[conv(weights="uniform")]), "relu"],
        "layers[1]",
        "Gaussian",
    ),
    "uniform biases": (["conv", "relu", conv(biases="uniform", bias_variance=0.1), "relu"], "layers[3]", "Gaussian"),
    "a norm of values with a mean": (["conv", "relu", "layer_norm"], "layers[2]", "mean"),
    "a norm of a sum with a mean": (["conv", residual("conv", "gelu"), "layer_norm"], "layers[2]", "mean"),
    "attention by 1/sqrt(d)": (["conv", "relu", "attention"], "layers[2]", "1/d"),
    "a branch without weights": (["conv", residual("tanh")], "layers[1]", "correlated|weights"),
    "a branch that holds its input": (["conv", residual(residual("relu", "conv"))], "layers[1]", "correlated|weights"),
    "two parts with a mean": (["conv", "relu", residual("conv", "relu")], "layers[2]", "mean"),
    "a sum with the inputs": ([residual("conv", "relu", conv(width=2))], "layers[0]", "inputs"),
}


@pytest.mark.parametrize("function", [nngp_kernel, ntk_kernel])
@pytest.mark.parametrize(("layers", "place", "causes"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_layer_and_the_cause(function, layers, place, causes):
    message = refusal(function, Network(layers=[*layers, *POOLED]), X)
    assert message.startswith(f"{place}:")
    assert any(cause in message for cause in causes.split("|"))


def test_flattened_positions_are_not_one_gaussian():
    """Each has a variance of its own."""
    message = refusal(nngp_kernel, Network(layers=["conv", "flatten", "tanh", "dense"]), X)
    assert message.startswith("layers[2]:") and "Gaussian" in message


@pytest.mark.parametrize("layers", [[conv(width=4), "relu", "conv", "relu", *POOLED], ["conv", "relu", *FLATTENED]])
def test_the_standard_parameterization_needs_widths(layers):
    message = refusal(ntk_kernel, Network(layers=layers), X, parameterization="standard")
    assert message.startswith("layers[") and "width" in message and "standard" in message


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_a_kernel_that_float32_cannot_hold_is_refused(unit):
    message = refusal(nngp_kernel, Network(layers=["conv", "relu", *POOLED]), unit * X, dtype="float32")
    assert message.startswith("dtype:") and "float64" in message


ALLOWED = {
    "uniform weights of infinite fan-in": ["conv", "relu", conv(weights="uniform"), "relu"],
    "uniform first weights, then more weights": [conv(weights="uniform"), "conv", "relu"],
    "orthogonal first weights": [conv(weights="orthogonal"), "relu"],
    "uniform biases of no variance": [conv(biases="uniform", bias_variance=0), "relu"],
    "uniform biases that no activation sees": ["conv", "relu", conv(biases="uniform", bias_variance=0.3)],
    "an activation after the identity": ["conv", "linear", "relu"],
    "an activation after a pool": ["conv", "avg_pool", "relu"],
    "a norm after an odd activation": ["conv", "erf", "layer_norm"],
    "one part with a mean, the skip": ["conv", "relu", residual("conv")],
    "one part with a mean, the branch": ["conv", residual("conv", "relu")],
    "a first block that projects": [residual("conv", "relu", "conv", skip=[conv(size=1)]), "relu"],
    "weights in the skip alone": ["conv", residual("relu", skip=["conv"])],
    "a block that never runs": ["conv", residual("relu", "relu", repeat=0), "relu"],
    "attention first": [ATTENTION, "relu"],
}


@pytest.mark.parametrize("layers", ALLOWED.values(), ids=ALLOWED)
def test_near_relations_are_allowed(layers):
    assert_follows_the_rules(Network(layers=[*layers, *POOLED]), X, dtypes=["float64"])


@pytest.mark.parametrize(
    ("inputs", "options", "field"),
    [
        ((X,), {"dtype": "float16"}, "dtype"),
        ((X,), {"parameterization": "mup"}, "parameterization"),
        ((X, X[:, :, :3]), {}, "x2"),
        ((X, X[:, :1]), {}, "x2"),
        ((X, X * np.nan), {}, "x2"),
        ((X[:, :, 0],), {}, "layers[0]"),
    ],
)
def test_bad_arguments_are_named(inputs, options, field):
    network = Network(layers=["conv", "relu", *POOLED])
    assert refusal(ntk_kernel, network, *inputs, **options).startswith(f"{field}:")


def test_float32_refuses_one_input_that_it_would_lose_but_not_a_zero():
    net, x = Network(layers=["conv", "relu", *POOLED]), X.copy()
    x[0] *= 1e-25
    for others in ({}, {"x2": x}, {"diagonal": True}, {"by_layer": True}):
        assert "float32's range" in refusal(nngp_kernel, net, x, dtype="float32", **others)
    assert np.allclose(nngp_kernel(net, x, X, dtype="float32"), nngp_kernel(net, x, X), rtol=1e-4, atol=0)
    x[0] = 0
    assert np.allclose(nngp_kernel(net, x, dtype="float32"), nngp_kernel(net, x), rtol=1e-4, atol=0)


def test_a_reversed_view_is_an_input_like_any_other():
    net = Network(layers=["conv", "relu", *POOLED])
    assert ntk_kernel(net, X[:1][::-1]) == ntk_kernel(net, X[:1])


@pytest.mark.parametrize(("activation", "depth"), [("erf", 50), ("sin", 20), ("sign", 4)])
def test_a_chaotic_network_does_not_amplify_float32s_rounding(activation, depth):
    net = Network(depth=depth, activation=activation, weight_variance=4, bias_variance=0.05)
    x = 1 + 1e-3 * np.random.default_rng(0).normal(size=(4, 7))
    assert np.allclose(ntk_kernel(net, x, dtype="float32"), ntk_kernel(net, x), rtol=1e-5, atol=0)


def test_an_activation_is_refused_where_it_outgrows_the_integrals():
    net = Network(depth=1, activation=torch.exp, weight_variance=1)
    assert nngp_kernel(net, [[2.0]]).item() == pytest.approx(np.exp(8), rel=1e-8)
    for kernel in (nngp_kernel, ntk_kernel):
        assert "grows too fast" in refusal(kernel, net, [[30**0.5]])


def test_named_columns_match_by_name():
    table, net = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 3)), columns=list("abc")), Network(depth=2)
    assert np.allclose(nngp_kernel(net, table, table[["c", "a", "b"]]), nngp_kernel(net, table))
    assert "match by name" in refusal(ntk_kernel, net, table, table.rename(columns={"a": "z"}))

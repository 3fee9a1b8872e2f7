"""How layers are written, shown and refused."""

import copy
import json
import math
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import gmdist
from gmdist import GmdistError, Network, layers
from gmdist.network import Architecture, Shape
from gmdist.network.layers import base
from gmdist.sampling.identity import canonical_form
from tests.network.test_layers import attention, conv, dense, random_case, residual

IMAGES, ROWS = np.ones((2, 3, 8, 8)), np.ones((2, 3))


def test_tables_records_and_bare_names_are_one_network():
    as_tables = Network(layers=[conv(8), {"layer": "relu"}, {"layer": "avg_pool", "size": 2}, "flatten", dense(1)])
    as_records = [layers.Conv(8, size=3.0, padding="SAME"), "ReLU", layers.AvgPool(), layers.Flatten, layers.Dense()]
    by_defaults = Network(width=8, activation="relu", layers=["Conv", "activation", "avg pool", "flatten", "dense"])
    assert as_tables == Network(layers=as_records) == by_defaults
    assert len({as_tables, by_defaults}) == 1
    assert as_tables != Network(layers=as_records, bias_variance=0.1)


def test_layers_that_make_a_chain_are_that_chain():
    written = Network(layers=[dense(5, weights="uniform"), "tanh", dense(2, weights="uniform")])
    assert written == Network([5], outputs=2, activation="tanh", weights="uniform")
    assert (written.widths, written.depth, written.weights, written.activation) == ((5,), 1, "uniform", "tanh")
    assert Network(layers=[dense(5), "tanh", dense(2, weight_variance=1)]).chain is None


@pytest.mark.parametrize("seed", range(20))
def test_a_network_survives_every_copy(seed):
    network = Network(layers=random_case(seed)[0], init="pytorch")
    rebuilt = Network(**json.loads(json.dumps(canonical_form(network))))
    assert network == rebuilt == pickle.loads(pickle.dumps(network)) == copy.deepcopy(network) == eval(repr(network))
    assert canonical_form(rebuilt) == canonical_form(network)


def test_the_networks_fields_are_each_layers_defaults():
    net = Network(init="pytorch", width=4, layers=["dense", "relu", residual(dense(4, bias_variance=0.5)), "dense"])
    first, block, last = net.layers[0], net.layers[2].branch[0], net.layers[3]
    assert (first.width, first.weights, first.bias_scaling, last.width) == (4, "uniform", "fan_in", 1)
    assert (block.weights, block.bias_variance, block.bias_scaling) == ("uniform", 0.5, "constant")
    assert Network(layers=["dense", "abs", "flatten", "dense"]).layers[0].width == math.inf
    critical = Network(layers=[conv(3), "tanh", "flatten", "dense"], init="critical", bias_variance=0.05)
    assert critical.layers[0].weight_variance == pytest.approx(1.760955)
    own_biases = Network(layers=[dense(3, bias_variance=0.05), "tanh", "dense"], init="critical")
    assert [each.weight_variance for each in own_biases.layers[::2]] == pytest.approx([1.760955, 1])


def test_printing_shows_the_layers():
    net = Network(
        layers=[conv(8, stride=2), residual("layer_norm", conv(8, weights="uniform"), repeat=3), "flatten", "dense"]
    )
    assert str(net).splitlines()[1:] == [
        "  [0] conv(width=8, stride=2)",
        "  [1] residual(repeat=3)",
        "      branch[0] layer_norm",
        "      branch[1] conv(width=8, weights='uniform')",
        "  [2] flatten",
        "  [3] dense(width=1)",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": []}, "layers: must be a list of layers"),
        ({"layers": "dense"}, "layers: must be a list of layers"),
        ({"layers": ["dens"]}, "layers[0].layer: 'dens' is unknown; did you mean 'dense'?"),
        ({"layers": ["dense(5)"]}, "layers[0].layer: dense takes nothing in brackets"),
        ({"layers": [{"width": 3}]}, "layers[0].layer: missing"),
        ({"layers": [dense(3, widht=2)]}, "layers[0].widht: unknown key; did you mean 'width'?"),
        ({"layers": [{"layer": "relu", "width": 3}]}, "layers[0].width: unknown key; this layer takes none"),
        ({"layers": ["dense", residual("relu", conv(0))]}, "layers[1].branch[1].width: must be a whole number"),
        ({"layers": [{"layer": "residual"}]}, "layers[0].branch: missing"),
        ({"layers": [conv(2, padding="reflect")]}, "layers[0].padding: 'reflect' is unknown"),
        ({"layers": [attention(2, scaling="1/n")]}, "layers[0].scaling: must be"),
        ({"layers": [dense(math.inf)]}, "layers[0].width: must be a whole number"),
        ({"layers": [dense(3)], "outputs": 2}, "outputs: is 2, but the last layer's width is 3"),
        ({"layers": ["dense", "relu"], "outputs": 2}, "outputs: is the last layer's width"),
        ({"layers": [dense(3), "relu", "dense"], "width": 2}, "width: no layer uses it"),
        ({"layers": ["dense", residual("dense")], "init": "critical"}, "init: the edge of chaos is not known with"),
        ({"layers": [dense(3), torch.nn.Dropout(), "dense"]}, "layers[1].activation: Dropout is random"),
        ({"layers": ["dense"], "depth": 2}, "depth: cannot be given with layers"),
        ({"layers": ["dense", "relu", "dense"], "activation": "tanh"}, "activation: no layer uses it"),
        (
            {"layers": ["dense", "relu", "tanh", "dense"], "init": "critical"},
            "init: relu and tanh have different edges",
        ),
        ({"layers": [residual(residual("dense", repeat=9999), repeat=9999)]}, "layers: with repeats there are"),
    ],
)
def test_a_bad_description_names_its_place(fields, message):
    with pytest.raises(GmdistError, match="^" + re.escape(message)):
        Network(**fields)


@pytest.mark.parametrize(
    ("tables", "inputs", "message"),
    [
        (
            [conv(4)],
            ROWS,
            "layers[0]: conv needs the shape (channels, length) or (channels, height, width), but gets (3,)",
        ),
        ([conv(4), "flatten", attention(4)], IMAGES, "layers[2]: attention needs the shape"),
        (
            [conv(4, size=9, padding="valid")],
            IMAGES,
            "conv needs at least the shape (3, 9, 9) without padding, but gets (3, 8, 8)",
        ),
        (
            [conv(4), *["avg_pool"] * 4],
            IMAGES,
            "layers[4]: avg_pool needs at least the shape (4, 2, 2), but gets (4, 1, 1)",
        ),
        (
            [dense(4), residual(dense(5))],
            ROWS,
            "layers[1]: residual cannot add its branch's shape (5,) to its skip's (4,)",
        ),
        ([dense(4), residual("relu", residual(conv(4)))], ROWS, "layers[1].branch[1].branch[0]: conv needs"),
        (
            [dense(4), "relu", dense(1)],
            IMAGES,
            "layers[2]: the last dense layer needs a flat shape such as (256,), but gets (4, 8, 8)",
        ),
        ([attention(6, heads=4)], IMAGES, "layers[0]: attention cannot share its width of 6 between 4 heads"),
        (["relu"], ROWS, "layers: none of them has weights"),
        ([conv(2)], np.ones((1, 1, 2, 2, 2)), "got shape (1, 1, 2, 2, 2)"),
        (["conv", "relu", "flatten", "dense"], IMAGES, "width: an infinite network cannot be sampled"),
        (
            [conv(2), "relu", "conv", "relu", "flatten", "dense"],
            IMAGES,
            "layers[2]: conv cannot be sampled at infinite width",
        ),
        ([dense(2), "dense", "relu", "tanh", "dense"], ROWS, "layers[3]: an infinite layer can be sampled through one"),
        (
            [dense(2), "relu", {"layer": "dense", "weights": "uniform"}, "relu", "dense"],
            ROWS,
            "layers[2]: an infinite layer is Gaussian only",
        ),
        (
            [conv(10**6), "flatten", "dense"],
            IMAGES,
            "layers[0]: conv holds 128,000,000 values for each network, past the limit",
        ),
        ([conv(1000)], IMAGES, "layers: the output's shape (1000, 8, 8) is past the limit"),
    ],
)
def test_what_cannot_be_drawn_gets_one_line(tables, inputs, message):
    with pytest.raises(GmdistError, match=re.escape(message)) as error:
        gmdist.sample(Network(layers=tables), 10, inputs=inputs)
    assert "\n" not in str(error.value)


def test_a_callable_is_a_layer():
    own, built_in = (Network(layers=[dense(4), each, "layer_norm", "dense"]) for each in (torch.tanh, "tanh"))
    variances = [gmdist.sample(each, 4000).output.values.var() for each in (pickle.loads(pickle.dumps(own)), built_in)]
    assert variances[0] == pytest.approx(variances[1], rel=0.15)


def test_layers_are_checked_without_torch():
    code = """
import sys, numpy, gmdist
from gmdist.network.inputs import as_inputs
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.methods.choice import method_for
net = gmdist.Network(width=4, layers=["conv", "layer_norm", "attention", "avg_pool", "flatten", "dense"])
method_for(Ensemble(net, as_inputs(numpy.ones((1, 2, 4))), 0)).blocks("cpu")
assert not {"torch", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("tables", "index"),
    [
        (["square", "dense"], 4),
        (["square", "layer_norm", "dense"], math.inf),
        (["tanh", dense(4, biases="student_t(3)", bias_variance=1)], 3),
        ([residual("tanh", "dense"), "dense"], 8),
        ([residual("square", "dense", repeat=2), "dense"], 2),
        ([residual(residual("square", "dense", repeat=3)), "dense"], 1),
        ([residual("layer_norm", "square", "dense", repeat=5), "dense"], 8),
    ],
)
def test_which_moments_exist(tables, index):
    network = Network(width=4, layers=["dense", dense(4, weights="student_t(8)"), *tables])
    assert Architecture(network.layers, Shape(2)).tail_indices[-1] == index


def test_a_new_layer_is_held_to_what_it_declares(monkeypatch):
    monkeypatch.setattr(base, "KINDS", dict(base.KINDS))

    def new(kind, **attributes):
        return type("New", (layers.Layer,), {"kind": kind, **attributes})()

    with pytest.raises(TypeError, match="two kinds of layer are called dense"):
        new("dense", growth=1)
    with pytest.raises(TypeError, match="must state its `growth`"):
        new("silent")
    halves = new("halves", growth=1, forward=lambda self, h, shape, run: h[:, :, ::2])
    with pytest.raises(TypeError, match=r"halves gave the shape \(2,\), but declared \(4,\)"):
        gmdist.sample(Network(layers=[dense(4), halves, "dense"]), 10)
    undeclared = new("undeclared", growth=1, forward=lambda self, h, shape, run: layers.Dense(4).forward(h, shape, run))
    with pytest.raises(TypeError, match="applied 3 affine maps, but declared 2"):
        gmdist.sample(Network(layers=[dense(4), undeclared, "dense"]), 10)

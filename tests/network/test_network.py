import subprocess
import sys

import numpy as np
import pytest
import torch

import gmdist
from gmdist import GmdistError, Network
from gmdist.network import activations, laws
from gmdist.network.quadrature import characteristic_function, law_rule
from gmdist.sampling.identity import canonical_form
from tests.literal import ACTIVATIONS, CONTINUOUS, LAWS


def test_the_tests_cover_every_activation_and_law():
    assert set(ACTIVATIONS) == set(activations.NAMES)
    assert set(LAWS) == set(laws.NAMES)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_records_describe_their_functions(name):
    record, z = activations.activation(name), np.r_[np.linspace(-90, 90, 721), 1e-9, -1e-9]
    values = record.function(torch.from_numpy(z)).numpy()
    np.testing.assert_allclose(values, ACTIVATIONS[name](z), rtol=1e-12, atol=1e-28)
    assert record.odd == np.allclose(ACTIVATIONS[name](-z), -values, rtol=1e-12)
    if record.sides:
        np.testing.assert_allclose(values, np.where(z < 0, *record.sides) * np.abs(z) ** record.growth * (z != 0))


@pytest.mark.parametrize("name", CONTINUOUS)
def test_law_records_describe_their_laws(name):
    record, reference = laws.law(name), CONTINUOUS[name]
    nodes, weights = law_rule(record)
    assert weights @ nodes**2 == pytest.approx(1, abs=1e-9)
    assert record.cumulant == pytest.approx(reference.stats("k"), abs=1e-9)
    t = np.array([0.3, 1.0, 3.0])
    expected = [reference.expect(lambda x, each=each: np.cos(each * x), limit=400) for each in t]
    np.testing.assert_allclose(characteristic_function(record, t), expected, atol=3e-5)


def test_inits_fill_in_fields_and_explicit_fields_win():
    assert Network(depth=2, init="he") == Network(depth=2)
    assert Network(depth=2, init="lecun").weight_variance == 1
    assert Network(depth=2, weights="uniform").biases == "normal"
    first, second = Network([8], init="pytorch").chain.affines(4)
    assert (first.weight_variance, first.bias_variance, second.bias_variance) == pytest.approx((1 / 12, 1 / 12, 1 / 24))
    assert Network([8], init="pytorch", bias_variance=0.5).chain.affines(4)[1].bias_variance == 0.5
    assert Network([8], init="pytorch", weights="normal").biases == "uniform"


def test_spellings_give_one_network():
    spelt = Network(width=1e1, depth=2.0, activation="Leaky ReLU( .250 )", weights="Student-T(5.0)", init="He")
    assert spelt == Network([10, 10], activation="leaky_relu(0.25)", weights="student_t(5)")
    assert Network(**canonical_form(spelt)) == spelt


@pytest.mark.parametrize(
    ("activation", "bias_variance", "expected"),
    [
        ("tanh", 0.05, 1.760955),
        ("tanh", 0, 1),
        ("erf", 0, np.pi / 4),
        ("relu", 0, 2),
        ("leaky_relu(0.5)", 0, 1.6),
    ],
)
def test_critical_init(activation, bias_variance, expected):
    network = Network(depth=3, init="critical", activation=activation, bias_variance=bias_variance)
    assert network.weight_variance == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("activation", "bias_variance"), [("relu", 0.1), ("step", 0), ("softplus", 0), ("gelu", 0)])
def test_critical_init_is_refused_where_there_is_none(activation, bias_variance):
    with pytest.raises(GmdistError, match="no stable edge of chaos"):
        Network(depth=3, init="critical", activation=activation, bias_variance=bias_variance)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"widths": [3, 0]}, "widths: must be a whole number from 1"),
        ({"widths": [2.5]}, "widths: must be a whole"),
        ({"widths": [True]}, "widths: must be a whole"),
        ({"widths": 5}, "widths: must be a list"),
        ({"widths": []}, "widths: must list"),
        ({"width": 3}, "depth: missing"),
        ({"depth": 10**9}, "depth: must be a whole number from 1 to 10,000"),
        ({"widths": [3], "depth": 2}, "depth: is 2"),
        ({"depth": 1, "activation": "rellu"}, "did you mean 'relu'"),
        ({"depth": 1, "activation": "leaky_relu"}, "needs a finite number"),
        ({"depth": 1, "weights": "student_t(2)"}, "weights: .* infinite variance"),
        ({"depth": 1, "biases": "orthogonal"}, "biases: orthogonal"),
        ({"depth": 1, "weight_variance": 0}, "weight_variance: must be"),
        ({"depth": 1, "bias_variance": float("nan")}, "bias_variance: must be"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(GmdistError, match=message):
        Network(**fields)


def test_an_infinite_network_cannot_be_sampled():
    with pytest.raises(GmdistError, match="width: an infinite"):
        gmdist.sample(Network(depth=2), 10)


def test_importing_loads_nothing_heavy():
    code = "import sys, gmdist; gmdist.Network(depth=1); print({'torch', 'dask', 'zarr', 'prefect'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_masked_inputs_are_refused():
    with pytest.raises(GmdistError, match="inputs: has masked values"):
        gmdist.sample(Network([3]), 10, inputs=np.ma.masked_equal([[1.0, -999.0]], -999))

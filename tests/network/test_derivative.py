import numpy as np
import pytest
import torch
from torch.nn import functional

from gmdist.errors import GmdistError
from gmdist.network.activations import NAMES, activation, activation_name
from gmdist.network.derivative import derivative

Z = torch.linspace(-7, 7.1, 200, dtype=torch.float64)


def record(function):
    return activation(activation_name(function))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("step", "sign")])
def test_a_built_in_derivative_is_autograds_and_its_record_is_true(name):
    z, slope = Z.clone().requires_grad_(), derivative(activation(name))
    values = slope.function(Z)
    np.testing.assert_allclose(values, torch.autograd.grad(activation(name).function(z).sum(), z)[0], atol=1e-14)
    assert slope.odd == torch.allclose(slope.function(-Z), -values)
    if slope.sides:
        np.testing.assert_allclose(values, np.where(Z < 0, *slope.sides) * Z.abs().numpy() ** slope.growth)


@pytest.mark.parametrize("function", ["step", "sign", lambda z: (z > 0.3).double(), lambda z: np.where(z > 1, 2.0, 0)])
def test_a_staircase_has_no_derivative(function):
    assert derivative(record(function)) is None


def test_a_numpy_functions_slope_is_right_up_to_its_kinks_and_jumps():
    slope = derivative(record(lambda z: np.where(z > 0.4, np.sin(np.minimum(z, 1.3)), -1.0)))
    z = torch.cat([Z, *(at + torch.tensor([-1e-3, -1e-10, 1e-10, 1e-3], dtype=torch.float64) for at in (0.4, 1.3))])
    np.testing.assert_allclose(slope.function(z), z.cos() * ((z > 0.4) & (z < 1.3)), atol=1e-10)
    np.testing.assert_allclose(slope.jumps, [0.4, 1.3], rtol=1e-10)


def test_kinks_become_jumps_and_waves_do_not():
    with torch.inference_mode():
        np.testing.assert_allclose(derivative(record(functional.hardswish)).jumps, [-3, 3])
    assert derivative(record(lambda z: (30 * z).sin())).jumps == ()


def test_the_derivative_of_a_squared_relu_is_homogeneous():
    assert derivative(record(lambda z: z.relu() ** 2)).sides == (0, 2)


def test_a_slope_is_found_where_autograd_gives_nan_or_nothing():
    overflowing = derivative(record(lambda z: torch.where(z > 0, z, 0.7 * z.exp() - 0.7)))
    np.testing.assert_allclose(overflowing.function(torch.tensor([1e3], dtype=torch.float64)), 1)
    detached = derivative(record(lambda z: z.detach().atan()))
    np.testing.assert_allclose(detached.function(Z), 1 / (1 + Z * Z), atol=1e-10)


def test_a_slope_with_no_mean_square_is_refused():
    with pytest.raises(GmdistError, match="so steep at zero"):
        derivative(record(lambda z: z.abs().sqrt()))

"""The true squared MMDs of networks with a wide last hidden layer, by quadrature. It shares no code with gmdist.

No sample of literal networks resolves these. But if one unit, or the input itself, precedes that layer, then given its
value h the layer's d units are i.i.d., and the output's characteristic function is φ_bias(t) · [E φ_w(t σ(z))]^d.
"""

from functools import cache

import numpy as np
from scipy import interpolate, stats

from tests.literal import ACTIVATIONS, CONTINUOUS

# Nodes and weights for ∫ f(t) N(t; 0, 1) dt, with f even.
_T = 0.3 * np.sinh(np.arange(0.05, 3.7, 0.1))
_T_WEIGHTS = 0.1 * np.hypot(0.3, _T) * np.exp(-(_T**2) / 2) * np.sqrt(2 / np.pi)


def _levels(step):
    """Tanh-sinh nodes and weights on (0, 1)."""
    u = np.arange(-3.0, 3.0 + step / 2, step)
    weights = np.cosh(u) / np.cosh(np.pi / 2 * np.sinh(u)) ** 2
    return 1 / (1 + np.exp(-np.pi * np.sinh(u))), weights / weights.sum()


@cache
def _nodes(law, step):
    if law == "rademacher":
        return np.array([-1.0, 1.0]), np.array([0.5, 0.5])
    levels, weights = _levels(step)
    upper = CONTINUOUS[law].isf(levels / 2)
    return np.r_[-upper, upper], np.r_[weights, weights] / 2


@cache
def _cut_normal_transform():
    x, (nodes, weights) = np.arange(0, 60, 0.004), _nodes("truncated_normal", 0.03)
    return interpolate.CubicSpline(x, np.cos(np.outer(x, nodes)) @ weights, bc_type=((1, 0.0), "not-a-knot"))


#: E cos(xw), for x ≥ 0.
TRANSFORMS = {
    "normal": lambda x: np.exp(-x * x / 2),
    "uniform": lambda x: np.sinc(x * 3**0.5 / np.pi),
    "rademacher": np.cos,
    "laplace": lambda x: 1 / (1 + x * x / 2),
    "student_t(5)": lambda x: (1 + 3**0.5 * x + x * x) * np.exp(-(3**0.5) * x),
    "truncated_normal": lambda x: _cut_normal_transform()(np.minimum(x, 59)),
}


def _iid_transforms(network, x, step):
    """For an input of one feature: the output's transform and the mixture's, each at unit variance."""
    phi, gain, d = ACTIVATIONS[network.activation], network.weight_variance, network.widths[-1]
    w, masses = _nodes(network.weights, step)
    b, b_masses = _nodes(network.biases, step) if network.bias_variance else (np.zeros(1), np.ones(1))
    masses = np.outer(masses, b_masses).ravel()

    def units(h):
        return np.abs(phi(np.add.outer(w * gain**0.5 * h, b * network.bias_variance**0.5))).ravel()

    if network.depth == 1:
        knots, shares = np.array([abs(x)]), np.ones(1)
    else:  # whatever depends on h is interpolated in log |h|, which gives each knot a weight
        logs = np.log(np.maximum(units(x), 1e-5 * np.sqrt(masses @ units(x) ** 2)))
        knots = np.linspace(logs.min() - 0.1, logs.max() + 0.1, round(12 / step))
        knots, shares = np.exp(knots), masses @ interpolate.CubicSpline(knots, np.eye(len(knots)))(logs)
    v = gain * np.array([masses @ units(h) ** 2 for h in knots])

    def with_bias(transform, variance):
        total = shares @ v + variance
        return shares @ transform(_T / total**0.5) * TRANSFORMS[network.biases](_T * (variance / total) ** 0.5)

    def given_h(t):
        each = [masses @ TRANSFORMS[network.weights](np.outer(units(h), t * (gain / d) ** 0.5)) for h in knots]
        return np.array(each) ** d

    is_constant = network.bias_scaling == "constant"
    return (
        with_bias(given_h, network.bias_variance / (1 if is_constant else d)),
        with_bias(lambda t: np.exp(-np.outer(v, t * t / 2)), network.bias_variance * is_constant),
    )


def _orthogonal_relu_transforms(d, step):
    """With one hidden layer and no bias. Its k live units hold a share Beta(k/2, (d − k)/2) of the norm."""
    levels, weights = _levels(step / 3)
    k = np.arange(1, d)
    k = k[np.abs(k - d / 2) < 4 * d**0.5]
    shares = np.r_[0, stats.beta.ppf(levels, k[:, None] / 2, (d - k[:, None]) / 2).ravel(), 1]
    masses = np.r_[0.5**d, np.outer(stats.binom.pmf(k, d, 0.5), weights).ravel(), 0.5**d]
    # The readout takes one coordinate of a point on a sphere.
    x, coordinates = np.arange(0, 10, 0.004), np.sqrt(d * stats.beta.ppf(levels, 0.5, (d - 1) / 2))
    sphere = interpolate.CubicSpline(x, np.cos(np.outer(x, coordinates)) @ weights)
    return masses @ sphere(np.outer(np.sqrt(2 * shares), _T)), np.exp(-(_T**2) / 2)


def _distances(network, x, step):
    if network.weights == "orthogonal":
        output, mixture = _orthogonal_relu_transforms(*network.widths, step)
    else:
        output, mixture = _iid_transforms(network, x, step)
    gaussian = np.exp(-(_T**2) / 2)
    gaps = {"mmd2": output - gaussian, "mmd2_mixture": output - mixture, "mmd2_limit": mixture - gaussian}
    return {name: _T_WEIGHTS @ gap**2 for name, gap in gaps.items()}


def wide_truth(network, x, step=0.2):
    """Each distance, with its change on a coarser rule as its error. The widths are (d,) or (1, d)."""
    fine, coarse = (_distances(network, x, each) for each in (step, 1.5 * step))
    return {name: (value, abs(value - coarse[name])) for name, value in fine.items()}

"""The true statistics of a network, from a large sample of literal ones. It shares no code with gmdist.

Rare networks of large scale carry the moments, so after each layer they are copied, at less weight (splitting).
Independent batches give the truth's own standard error.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import interpolate, special

from tests.literal import ACTIVATIONS, CONTINUOUS, draw_law

BATCHES = 8
#: E φ(z)² / E z², where that is a constant.
HOMOGENEOUS = {"relu": 0.5, "leaky_relu(0.25)": 0.53125, "linear": 1.0, "abs": 1.0}
_FRESH_UNITS = 24
# Nodes and weights for ∫ f(t) N(t; 0, 1) dt, with f even.
_STEP = 0.1
_T = 0.3 * np.sinh(np.arange(_STEP / 2, 3.7, _STEP))
_T_WEIGHTS = _STEP * np.hypot(0.3, _T) * np.exp(-(_T**2) / 2) * np.sqrt(2 / np.pi)
_GAUSSIAN = np.exp(-(_T**2) / 2)


class Batch(NamedTuple):
    weights: np.ndarray
    #: Over (network, input).
    output: np.ndarray
    #: At the first input, for each network: q, U, two independent estimates of V, and the last hidden layer's terms.
    columns: dict
    #: For each hidden layer: E z², E z⁴, and the share of dead units.
    layers: np.ndarray


def random_numbers(network, inputs):
    """How many one network takes."""
    sizes = [len(inputs[0]), *network.widths, 1]
    if _by_rotation(network, inputs):
        return sum(max(a, b) for a, b in itertools.pairwise(sizes))
    fresh = 2 * _FRESH_UNITS * sizes[-3] * _needs_fresh_units(network)
    return (sum(a * b for a, b in itertools.pairwise(sizes)) + fresh) * (4 if network.weights == "orthogonal" else 1)


def _by_rotation(network, inputs):
    return network.weights in ("normal", "orthogonal") and len(inputs) == 1


def _needs_fresh_units(network):
    return network.weights not in ("normal", "orthogonal") and network.activation not in HOMOGENEOUS


def _bias_variance(network, fan_in):
    return network.bias_variance / (fan_in if network.bias_scaling == "fan_in" else 1)


def _affine(network, h, width, rng, *, literal=False):
    """Pre-activations over (network, unit, input), and the weights if they were made."""
    (count, fan_in, inputs), w = h.shape, None
    if network.weights in ("normal", "orthogonal") and inputs == 1 and not literal:
        g = rng.standard_normal((count, max(width, fan_in) if network.weights == "orthogonal" else width, 1))
        if network.weights == "orthogonal":
            g /= np.sqrt(np.mean(g**2, axis=1, keepdims=True))
        z = g[:, :width] * np.sqrt(network.weight_variance * np.mean(h**2, axis=1, keepdims=True))
    else:
        w = draw_law(rng, network.weights, (count, width, fan_in)) * np.sqrt(network.weight_variance / fan_in)
        z = w @ h
    if network.bias_variance:
        z = z + draw_law(rng, network.biases, (count, width, 1)) * np.sqrt(_bias_variance(network, fan_in))
    # Sums that cancel exactly do not in floating point.
    z[np.abs(z) < 1e-13 * np.abs(h).max(axis=1, keepdims=True)] = 0
    return z, w


def _law_nodes(law, count):
    if law == "rademacher":
        return np.array([-1.0, 1.0]), np.array([0.5, 0.5])
    reach = min(CONTINUOUS[law].isf(1e-14), 200)
    edges = np.sinh(np.linspace(-1, 1, count + 1) * np.arcsinh(reach / 0.05)) * 0.05
    nodes, masses = (edges[1:] + edges[:-1]) / 2, np.diff(CONTINUOUS[law].cdf(edges))
    masses /= masses.sum()
    return nodes / np.sqrt(masses @ nodes**2), masses


def mixing_variance(network, h, rng):
    """V = σw² E[φ(z)² | h], twice."""
    phi, bias_variance = ACTIVATIONS[network.activation], _bias_variance(network, h.shape[1])
    spread = network.weight_variance * np.mean(h[..., 0] ** 2, axis=1)
    if _needs_fresh_units(network):
        z = _affine(network, h[..., :1], 2 * _FRESH_UNITS, rng)[0].reshape(len(h), 2, -1)
        return network.weight_variance * np.mean(phi(z) ** 2 + phi(-z) ** 2, axis=2).T / 2
    if network.activation in HOMOGENEOUS:
        powers = HOMOGENEOUS[network.activation] * (spread + bias_variance)
    else:
        (g, g_masses), (b, b_masses) = _law_nodes("normal", 400), _law_nodes(network.biases, 300)
        b, b_masses = (b * np.sqrt(bias_variance), b_masses) if bias_variance else (np.zeros(1), np.ones(1))
        if network.biases == "normal":
            spread, b, b_masses = spread + bias_variance, np.zeros(1), np.ones(1)

        def power(each):
            return g_masses @ phi(np.sqrt(each) * g[:, None] + b) ** 2 @ b_masses + 1e-300

        logs = np.log(spread[spread > 0]) if spread.any() else np.zeros(1)
        knots = np.linspace(logs.min() - 0.1, logs.max() + 0.1, 60)
        powers = np.full(len(h), power(0.0))
        curve = interpolate.PchipInterpolator(knots, np.log([power(each) for each in np.exp(knots)]))
        powers[spread > 0] = np.exp(curve(logs))[: np.count_nonzero(spread)]
    return network.weight_variance * np.stack([powers, powers])


def split(size, weights, rng):
    """Which networks go on, and their weights."""
    count, size = len(size), size / (size.max() or 1)
    worth = 1 + size / (weights @ size or 1) + size**2 / (weights @ size**2 or 1)
    if np.sum((shares := weights * worth / (weights @ worth)) ** 2) <= 2 / count:
        return slice(None), weights
    kept = np.searchsorted(np.cumsum(shares), (np.arange(count) + rng.random()) / count).clip(max=count - 1)
    return kept, 1 / worth[kept] / np.sum(1 / worth[kept])


def simulate(network, inputs, count, rng):
    phi, h = ACTIVATIONS[network.activation], np.repeat(np.asarray(inputs, float).T[None], count, axis=0)
    weights, layers = np.full(count, 1 / count), []
    for index, width in enumerate(network.widths):
        kept, weights = split(np.sum(h[..., 0] ** 2, axis=1), weights, rng)
        h = h[kept]
        if index == network.depth - 1:
            q = network.weight_variance * np.mean(h[..., 0] ** 2, axis=1) + _bias_variance(network, h.shape[1])
            v = mixing_variance(network, h, rng)
            columns = {"q": q, "v": v if index else np.full_like(v, v.mean())}  # at a fixed input, it is a constant
        z = _affine(network, h, width, rng)[0]
        h = phi(z)
        if network.activation in (
            "gelu",
            "silu",
            "softplus",
            "sigmoid",
        ):  # their left tails underflow, but are not zero
            h[(h == 0) & (z < 0)] = 1e-100
        first = z[..., 0]
        layers.append([weights @ each.mean(axis=1) for each in (first**2, first**4, h[..., 0] == 0)])
    output, readout = _affine(network, h, 1, rng, literal=True)
    columns["u"] = network.weight_variance * np.mean(h[..., 0] ** 2, axis=1)
    columns["z"], columns["y"] = z[..., 0], readout[:, 0] * h[..., 0] * np.sqrt(h.shape[1])
    return Batch(weights, output[:, 0], columns, np.array(layers))


def _moments(network, batch):
    """The statistics that are ratios of means."""
    w, y, columns = batch.weights, batch.output[:, 0], batch.columns
    variance, (first, second) = w @ y**2, columns["v"]
    if network.weights == "orthogonal":
        cov_z2, cov_y2 = (_pair_covariance(w, columns[name] ** 2) for name in "zy")
    else:
        cov_z2, cov_y2 = w @ (columns["q"] - w @ columns["q"]) ** 2, w @ ((first - w @ first) * (second - w @ second))
    if network.depth == 1 and network.weights != "orthogonal":  # V is a constant, which each batch estimates
        cov_y2 = 0.0
    found = {
        "variance": variance,
        "excess_kurtosis": w @ (y / np.sqrt(variance)) ** 4 - 3,
        "zero_fraction": w @ (y == 0),
        "cov_z2": cov_z2,
        "cov_y2": cov_y2,
        "mixing_cv2": cov_y2 / (w @ (columns["u"] if network.weights == "orthogonal" else first)) ** 2,
        "layer_variance": batch.layers[:, 0],
        "layer_excess_kurtosis": batch.layers[:, 1] / batch.layers[:, 0] ** 2 - 3,
        "layer_dead_fraction": batch.layers[:, 2],
    }
    return found | ({"covariance": w @ (y * batch.output[:, 1])} if batch.output.shape[1] > 1 else {})


def _pair_covariance(w, squares):
    units = squares.shape[1]
    pairs = (squares.sum(axis=1) ** 2 - (squares**2).sum(axis=1)) / (units * (units - 1))
    return w @ pairs - (w @ squares.mean(axis=1)) ** 2


def _cdf_distances(w, y):
    order = np.argsort(y)
    x, upto = y[order] / np.sqrt(w @ y**2), np.cumsum(w[order])
    gaussian = special.ndtr(x)
    kolmogorov = max(np.abs(upto - gaussian).max(), np.abs(upto - w[order] - gaussian).max())
    grid = np.sinh(np.linspace(-1, 1, 20_001) * np.arcsinh(max(8, np.abs(x).max())))
    # Each tail is summed from its own end, or rounding would be integrated over a vast range.
    below, above = np.r_[0, upto], np.r_[np.cumsum(w[order][::-1])[::-1], 0]
    at = np.searchsorted(x, grid)
    gap = np.where(grid < 0, below[at], above[at]) - special.ndtr(-np.abs(grid))
    return {"kolmogorov": kolmogorov, "wasserstein": np.trapezoid(np.abs(gap), grid)}


def _gaps(network, batch, kernel):
    """For each squared MMD, the difference of characteristic functions, times the root of the quadrature's weights."""
    w, y, (first, second) = batch.weights, batch.output[:, 0], batch.columns["v"]
    nodes, masses = _law_nodes(network.biases, 8000)

    def scale_mixture(variances, bias_variance, total):
        s = _T**2 / 2 / total
        if network.biases == "normal" or not bias_variance:
            return w @ np.exp(-np.outer(variances + bias_variance, s))
        bias = masses @ np.cos(np.outer(nodes, _T) * np.sqrt(bias_variance / total))
        return w @ np.exp(-np.outer(variances, s)) * bias

    own_bias, limit_bias = _bias_variance(network, network.widths[-1]), _bias_variance(network, np.inf)
    if network.weights == "normal":
        output = scale_mixture(batch.columns["u"], own_bias, w @ batch.columns["u"] + own_bias)
    else:
        output = w @ np.cos(np.outer(y / np.sqrt(w @ y**2), _T))
    total = w @ (first + second) / 2 + limit_bias
    mixture = scale_mixture((first + second) / 2, limit_bias, total)
    correction = 0 * mixture
    if _needs_fresh_units(network):  # Richardson's extrapolation takes out the bias that V's noise gives
        correction = mixture - (scale_mixture(first, limit_bias, total) + scale_mixture(second, limit_bias, total)) / 2
    mixture += correction
    gaps = {"mmd2": output - _GAUSSIAN, "mmd2_mixture": output - mixture, "mmd2_limit": mixture - _GAUSSIAN}
    gaps["correction"] = correction
    if w @ y**2 < 9:  # past this, the nodes are too far apart
        gaps["mmd2_paper"] = w @ np.cos(np.outer(y, _T)) - _GAUSSIAN ** (w @ y**2)
    gaps = {name: gap * np.sqrt(_T_WEIGHTS) for name, gap in gaps.items()}
    if kernel is not None:
        # In polar coordinates, where the weight is r·exp(−r²/2).
        radii, angles = 0.3 * np.sinh(np.arange(0.1, 3.7, 0.2)), np.arange(0.5, 24) * np.pi / 24
        weights = np.repeat(0.2 * np.hypot(0.3, radii) * radii * np.exp(-(radii**2) / 2), len(angles))
        t = np.multiply.outer(radii, np.c_[np.cos(angles), np.sin(angles)]).reshape(-1, 2) / np.sqrt(np.trace(kernel))
        seen = np.array([w @ np.cos((batch.output @ each).astype(np.float32)) for each in t])
        gaps["mmd2_joint"] = (seen - np.exp(-np.sum(t @ kernel * t, axis=1) / 2)) * np.sqrt(weights / weights.sum())
    return gaps


def _squared_norm(gaps):
    """Unbiased, from products of different batches; with its jackknife error."""

    def among(rows):
        return (rows.sum(axis=0) @ rows.sum(axis=0) - np.sum(rows**2)) / (len(rows) * (len(rows) - 1))

    return among(gaps), np.std([among(np.delete(gaps, i, 0)) for i in range(len(gaps))]) * np.sqrt(len(gaps) - 1)


@np.errstate(all="ignore")
def truth(network, inputs, count, rng, kernel=None):
    """Each statistic at the first input, with its standard error. `kernel` is the Gaussian of `mmd2_joint`."""
    return statistics_of(network, [simulate(network, inputs, count // BATCHES, rng) for _ in range(BATCHES)], kernel)


@np.errstate(all="ignore")
def statistics_of(network, batches, kernel=None):
    """The network gives the laws, the activation and the width of the last hidden layer."""
    pooled = Batch(
        np.concatenate([each.weights for each in batches]) / BATCHES,
        np.concatenate([each.output for each in batches]),
        {name: np.concatenate([each.columns[name] for each in batches], -(name == "v")) for name in batches[0].columns},
        np.mean([each.layers for each in batches], axis=0),
    )
    whole, *parts = (
        _moments(network, each) | _cdf_distances(each.weights, each.output[:, 0]) for each in (pooled, *batches)
    )
    found = {name: (whole[name], np.std([each[name] for each in parts], 0, ddof=1) / BATCHES**0.5) for name in whole}
    gaps = [_gaps(network, each, kernel) for each in batches]
    for name in set.intersection(*map(set, gaps)):
        found[name] = _squared_norm(np.array([each[name] for each in gaps]))
    # A tenth of the correction is taken to be left; and the bias's law is on a grid.
    doubt = 0.1 * np.sqrt(abs(found.pop("correction")[0])) + 1e-8 * (network.biases != "normal")
    for name in ("mmd2_mixture", "mmd2_limit"):
        value, error = found[name]
        found[name] = value, error + doubt * (doubt + 2 * np.sqrt(abs(value)))
    return found

"""The output's excess kurtosis to first order in 1/width, for any activation.

This is the four-point recursion of arXiv:1910.00019, with the fourth cumulants of the weights and biases.
"""

import math
from functools import lru_cache

import numpy as np

from gmdist.network import Activation, Law, Layer, Network
from gmdist.network.inputs import Inputs
from gmdist.network.quadrature import characteristic_function, law_rule, unit_mean

_GRID = 2048
_EXACT_TERMS = 8
#: In the logarithm of a variance. A parabola through three knots is good to about 1e-6.
_KNOT_STEP = 1 / 32


def has_first_order_kurtosis(network: Network) -> bool:
    return network.weight_law.independent and not network.nonlinearity.homogeneous


def first_order_kurtosis(network: Network, inputs: Inputs) -> np.ndarray:
    """One value for each input; NaN for a redrawn input, whose spread is not small in 1/width."""
    if inputs.rows is None:
        return np.full(1, np.nan)
    with np.errstate(all="ignore"):
        return np.array([_at_one_input(network, row) for row in inputs.rows])


@lru_cache(maxsize=2**14)
def _log_powers(activation: Activation, bias: Law, bias_variance: float, knot: int) -> np.ndarray:
    def mean(order: int) -> np.ndarray:
        spread = np.exp([knot * _KNOT_STEP])
        return unit_mean(lambda z: activation.function(z) ** order, spread, bias, bias_variance, activation.smooth)

    return np.log(np.maximum(np.r_[mean(2), mean(4)], math.ulp(0)))


def _powers(network: Network, layer: Layer, spread: float) -> tuple[float, float, float]:
    """E φ², E φ⁴ and the slope of the first, when w·h has variance `spread`. Layers and inputs share the knots."""
    if not spread < math.inf:
        return math.nan, math.nan, math.nan
    position = math.log(max(spread, 1e-300)) / _KNOT_STEP
    knot, x = round(position), position - round(position)
    below, at, above = (
        _log_powers(network.nonlinearity, network.bias_law, layer.bias_variance, knot + step) for step in (-1, 0, 1)
    )
    slope, bend = (above - below) / 2, above - 2 * at + below
    second, fourth = np.exp(at + x * (slope + x * bend / 2))
    return second, fourth, second * (slope + x * bend)[0] / _KNOT_STEP / spread if spread else 0.0


def _at_one_input(network: Network, row: np.ndarray) -> float:
    first, *middle, readout = network.layers(len(row))
    if network.weight_law.rotation_invariant:
        second, fourth, _ = _powers(network, first, first.weight_variance * row @ row)
    else:
        second, fourth = _first_layer_powers(network, first, row)
    # The variance of the mean of φ² over a layer's units.
    fluctuation = (fourth - second**2) / first.width
    for layer in middle:
        second, fourth, slope = _powers(network, layer, network.weight_variance * second)
        fluctuation = (fourth - second**2) / layer.width + (network.weight_variance * slope) ** 2 * fluctuation
    cumulant = network.weight_variance**2 * (3 * fluctuation + network.weight_law.cumulant * fourth / readout.fan_in)
    cumulant += network.bias_law.cumulant * readout.bias_variance**2
    return float(cumulant / (network.weight_variance * second + readout.bias_variance) ** 2)


def _first_layer_powers(network: Network, layer: Layer, row: np.ndarray) -> tuple[float, float]:
    """E φ² and E φ⁴ in the first layer, which is far from Gaussian when the input has few features."""
    import torch

    sizes = np.sort(np.abs(row[row != 0]))[::-1] * math.sqrt(layer.weight_variance)
    terms = [(network.weight_law, size) for size in sizes[:_EXACT_TERMS]]
    terms += [(network.bias_law, math.sqrt(layer.bias_variance))] * bool(layer.bias_variance)
    if len(terms) <= 2 or (all(law.lattice for law, _ in terms) and len(sizes) <= _EXACT_TERMS):
        z, weights = np.zeros(1), np.ones(1)
        for law, size in terms:
            nodes, masses = law_rule(law)
            z, weights = np.add.outer(z, size * nodes).ravel(), np.outer(weights, masses).ravel()
    else:
        # The sum's density, from its characteristic function. The smallest terms count as one
        # Gaussian, widened to three grid steps so that the transform does not ring.
        step = 48 * math.sqrt(sizes @ sizes + layer.bias_variance) / _GRID
        t = 2 * np.pi * np.fft.rfftfreq(_GRID, step)
        rest = max(sizes[_EXACT_TERMS:] @ sizes[_EXACT_TERMS:], (1.5 * step) ** 2)
        transform = np.exp(-rest * t * t / 2)
        for law, size in terms:
            transform *= characteristic_function(law, size * t)
        # Half a step off zero, where an activation may jump.
        z, weights = (np.fft.fftfreq(_GRID) * _GRID + 0.5) * step, np.fft.irfft(transform * np.exp(0.5j * step * t))
    squares = network.nonlinearity.function(torch.from_numpy(z)).numpy() ** 2
    return weights @ squares, weights @ squares**2

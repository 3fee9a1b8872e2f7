"""The output's excess kurtosis to first order in 1/width, for any activation.

This is the four-point recursion of arXiv:1910.00019, with the fourth cumulants of the weights and biases.
"""

import math

import numpy as np

from gmdist.network import Layer, Network
from gmdist.network.inputs import Inputs
from gmdist.network.quadrature import characteristic_function, law_rule, unit_mean

_GRID = 2048
_EXACT_TERMS = 8


def has_first_order_kurtosis(network: Network) -> bool:
    return network.weight_law.independent and not network.nonlinearity.homogeneous


def first_order_kurtosis(network: Network, inputs: Inputs) -> np.ndarray:
    """One value for each input; NaN for a redrawn input, whose spread is not small in 1/width."""
    if inputs.rows is None:
        return np.full(1, np.nan)
    with np.errstate(all="ignore"):
        return np.array([_at_one_input(network, row) for row in inputs.rows])


def _at_one_input(network: Network, row: np.ndarray) -> float:
    function = network.nonlinearity.function
    first, *middle, readout = network.layers(len(row))

    def powers(layer: Layer, spread: np.ndarray, order: int) -> np.ndarray:
        return unit_mean(
            lambda z: function(z) ** order, spread, network.bias_law, layer.bias_variance, network.nonlinearity.smooth
        )

    if network.weight_law.rotation_invariant:
        spread = np.array([first.weight_variance * row @ row])
        second, fourth = (powers(first, spread, order)[0] for order in (2, 4))
    else:
        second, fourth = _first_layer_powers(network, first, row)
    # The variance of the mean of φ² over a layer's units.
    fluctuation = (fourth - second**2) / first.width
    for layer in middle:
        spread = network.weight_variance * second * np.array([1, 0.999, 1.001])
        second, below, above = powers(layer, spread, 2)
        fourth = powers(layer, spread[:1], 4)[0]
        slope = (above - below) / (0.002 * spread[0]) if spread[0] else 0.0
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
        z, weights = np.fft.fftfreq(_GRID) * _GRID * step, np.fft.irfft(transform)
    squares = network.nonlinearity.function(torch.from_numpy(z)).numpy() ** 2
    return weights @ squares, weights @ squares**2

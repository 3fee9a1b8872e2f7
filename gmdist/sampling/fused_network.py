"""Whole networks in one CPU kernel, for one input, i.i.d. weights and a homogeneous activation.

The laws are symmetric, so a unit's sign is a fair coin that is independent of its size. The kernel draws how
many units are positive, and puts them first. Under ReLU the others are never computed, nor are the weights
that would read them: a quarter of the weights are made.
"""

from typing import Any

import numpy as np
from numpy import float64, uint32

from gmdist.jit import kernel
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.fused import aligned, any_outside, start_stream, two_units
from gmdist.sampling.generator import Normal, compiled_law, inline, next_pair, next_word
from gmdist.sampling.lanes import LANES, absolute, convert, count_bits, full, less, load, sqrt, store
from gmdist.sampling.record import FLOAT32_NORMS, TIE, Trace, input_norm

_NORMAL = Normal()


@inline
def _fair_coins(state: Any, coins: int) -> Any:
    heads = full(0, uint32)
    for first in range(0, coins, 32):
        state, word = next_word(state)
        heads = heads + count_bits(word >> max(32 - (coins - first), 0))
    return state, heads


@kernel
def _networks(
    weights: Any,
    biases: Any,
    x: np.ndarray,
    layers: np.ndarray,
    sides: tuple[float, float],
    tie: float,
    address: Any,
    norms: np.ndarray,
    firsts: np.ndarray,
) -> None:
    """For each map (width, Std w, Std b): Σh² of what enters it, and its first unit. No `x` means a redrawn one."""
    size, count = max(len(x), int(layers[:, 0].max())) + 1, norms.shape[1]
    h, z, counts = aligned(size * LANES, x.dtype), aligned(size * LANES, x.dtype), np.empty(LANES, uint32)
    left, right = sides
    for network in range(0, count, LANES):
        state, rows = start_stream(address, network, 0), max(len(x), 1)
        for row in range(len(x)):
            store(h, row * LANES, full(x[row], x.dtype))
        if not len(x):
            state, value, _ = next_pair(_NORMAL, state)
            store(h, 0, convert(value, x.dtype))
        for index in range(len(layers)):
            width, weight_std, bias_std = int(layers[index, 0]), layers[index, 1], layers[index, 2]
            norm = full(0.0, float64)
            for row in range(rows):
                entering = convert(load(h, row * LANES), float64)
                norm = norm + entering * entering
            store(norms, index * count + network, norm)
            state, positive = _fair_coins(state, width)
            store(counts, 0, positive)
            units = width if left else max(int(counts.max()), 1)
            for unit in range(0, units, 2):
                state, even, odd = two_units(weights, state, h, rows)
                even, odd = even * (weight_std * weights.unit), odd * (weight_std * weights.unit)
                if bias_std:
                    state, first, second = next_pair(biases, state)
                    even = even + convert(first, x.dtype) * (bias_std * biases.unit)
                    odd = odd + convert(second, x.dtype) * (bias_std * biases.unit)
                store(z, unit * LANES, even)
                store(z, (unit + 1) * LANES, odd)
            if tie:
                least = convert(sqrt(norm * weight_std**2 + bias_std**2) * tie, x.dtype)
                for unit in range(units):
                    store(z, unit * LANES, load(z, unit * LANES) * less(least, absolute(load(z, unit * LANES))))
            store(firsts, index * count + network, convert(load(z, 0), float64))
            for unit in range(units):
                is_positive = less(full(unit, x.dtype), convert(positive, x.dtype))
                store(h, unit * LANES, absolute(load(z, unit * LANES)) * (is_positive * (right - left) + left))
            rows = units


def forward_fused(ensemble: Ensemble, networks: range) -> Trace:
    network, rows = ensemble.network, ensemble.inputs.rows
    assert network.nonlinearity.sides is not None
    layers = np.array([(each.width, each.weight_variance**0.5, each.bias_variance**0.5) for each in ensemble.layers])
    norms, firsts = np.empty((2, len(layers), len(networks)))
    # Without biases their law is moot, and the weights' own needs no other machine code.
    laws = (
        compiled_law(network.weight_law),
        compiled_law(network.bias_law if network.bias_variance else network.weight_law),
    )
    sides, tie = tuple(map(float, network.nonlinearity.sides)), TIE * network.weight_law.lattice
    address = (*divmod(ensemble.key, 2**32), networks.start, 0, 0, 0)

    def run(dtype: type) -> None:
        x = np.empty(0, dtype) if rows is None else rows[0].astype(dtype)
        _networks(*laws, x, layers, sides, tie, address, norms, firsts)

    if in_range := ensemble.suits_float32:
        run(np.float32)
        in_range = not any_outside(norms, *FLOAT32_NORMS)
    if not in_range:
        run(np.float64)
        norms[0] = norms[0] if rows is None else input_norm(rows)
    trace = Trace(ensemble)
    for index in range(network.depth - 1 if in_range else 0, len(layers)):
        trace.enter(index, norms[index, None], None, checked=in_range)
    trace.output = firsts[-1:]
    trace.preactivations = list(firsts[:-1, None]) if ensemble.by_layer else []
    return trace

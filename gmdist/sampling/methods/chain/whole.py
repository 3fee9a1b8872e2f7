"""Whole networks in one CPU kernel, for one input and i.i.d. weights. Sixteen at a time stay in cache.

The laws are symmetric, so a unit's sign is a fair coin that is independent of its size. For a homogeneous
activation the kernel draws how many units are positive, and puts them first. Under ReLU the others are never
computed, nor are the weights that would read them: a quarter of the weights are made.
"""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload
from numpy import float64, uint32, uint64

from gmdist.runtime.floats import FLOAT32_NORMS, TIE
from gmdist.runtime.jit import INLINE, inline, kernel
from gmdist.runtime.lanes import (
    LANES,
    absolute,
    call,
    convert,
    count_bits,
    full,
    if_less,
    largest,
    load,
    sqrt,
    store,
    view,
)
from gmdist.sampling.backends.cpu.activations import compiled_activation, compiled_probe
from gmdist.sampling.backends.cpu.generator import Normal, Rademacher, compiled_law, next_pair, next_word
from gmdist.sampling.backends.cpu.products import aligned, start_stream, two_units
from gmdist.sampling.backends.cpu.sums import any_outside, root_fourth, squared_norm, store_share_sums, without_tie
from gmdist.sampling.methods.chain.plan import ChainPlan
from gmdist.sampling.methods.chain.trace import ChainTrace
from gmdist.sampling.observables import SHARE_SUMS, keeps_share_sums
from gmdist.sampling.probe import NO_SLOPES, Probe, slopes_for
from gmdist.sampling.trace import Trace
from gmdist.theory.mixing import has_exact_mixing, needs_fourth_powers

_NORMAL = Normal()
#: No single layer has this stream.
_STREAM = 2**32 - 1
_SIGN_BIT = uint64(2**63)
#: The rows of `for_mixing`.
_MEAN, _SCATTER, _ROOT_FOURTH = range(3)


@inline
def _fair_coins(state: Any, coins: int) -> Any:
    heads = full(0, uint32)
    for first in range(0, coins, 32):
        state, word = next_word(state)
        heads = heads + count_bits(word >> max(32 - (coins - first), 0))
    return state, heads


def _two_units(law: Any, state: Any, h: np.ndarray, rows: int) -> Any:
    """Compiled code gets this, or for Rademacher weights the one that takes 32 of them from a word."""
    return two_units(law, state, h, rows)


@inline
def _signed_sum(total: Any, signs: Any, h: np.ndarray, top: int, bottom: int) -> Any:
    for row in range(top, bottom):
        total = total + view(view(load(h, row * LANES), uint64) ^ (signs & _SIGN_BIT), float64)
        signs = signs << 1
    return total


def _two_units_by_bits(law: Any, state: Any, h: np.ndarray, rows: int) -> Any:
    even = odd = full(0.0, float64)
    for top in range(0, rows, 16):
        state, word = next_word(state)
        even = _signed_sum(even, convert(word, uint64) << 32, h, top, min(top + 16, rows))
        odd = _signed_sum(odd, convert(word, uint64) << 48, h, top, min(top + 16, rows))
    return state, even, odd


@overload(_two_units, jit_options=INLINE)
def _(law: Any, state: Any, h: np.ndarray, rows: int) -> Any:
    return _two_units_by_bits if law.instance_class is Rademacher else _two_units


@inline
def _activate_two_values(activate: int, z: np.ndarray, h: np.ndarray, units: int, pair: np.ndarray) -> None:
    """For units that are all ±c, as after Rademacher weights on one feature."""
    store(pair, 0, absolute(load(z, 0)))
    store(pair, LANES, absolute(load(z, 0)) * -1.0)
    call(activate, (pair, pair, 2 * LANES))
    for unit in range(0, units * LANES, LANES):
        store(h, unit, if_less(load(z, unit), 0.0, load(pair, LANES), load(pair, 0)))


@kernel
def _networks(
    weights: Any,
    biases: Any,
    layers: np.ndarray,
    slopes: np.ndarray,
    gaussian: bool,
    tie: float,
    x: np.ndarray,
    activation: tuple[int, float, float],
    mixing: tuple[int, int, bool],
    address: Any,
    norms: np.ndarray,
    firsts: np.ndarray,
    for_mixing: np.ndarray,
    shares: np.ndarray,
) -> None:
    """For each map (width, Std w, Std b): Σh² of what enters it, and its first unit. No `x` means a redrawn one.

    An activation is its callback, or 0 and its two sides. What V needs is a probe's callback and units, or √Σh⁴.
    `shares` gets the last hidden layer's SHARE_SUMS, unless it is empty.
    """
    (activate, left, right), (probe, probe_units, fourth_powers) = activation, mixing
    count, last = norms.shape[2], len(layers) - 2
    size = max(len(x), probe_units) + 1
    for index in range(len(layers)):
        size = max(size, int(layers[index, 0]) + 1)
    h, z, probed = aligned(size * LANES, x.dtype), aligned(size * LANES, x.dtype), np.empty(2 * LANES)
    pair, state = np.empty(2 * LANES, x.dtype), start_stream(address, 0, 0)
    for network in range(0, count, LANES):
        rows = max(len(x), 1)
        for row in range(len(x)):
            store(h, row * LANES, full(x[row], x.dtype))
        if not len(x):
            state, value, _ = next_pair(_NORMAL, state)
            store(h, 0, convert(value, x.dtype))
        for index in range(len(layers)):
            width, weight_std, bias_std = int(layers[index, 0]), layers[index, 1], layers[index, 2]
            norm = squared_norm(h, 0, LANES, rows)
            store(norms, index * count + network, norm)
            if fourth_powers and index == last:
                store(for_mixing, _ROOT_FOURTH * count + network, root_fourth(h, 0, LANES, rows, norm))
            if len(shares) and index > last:
                store_share_sums(h, 0, LANES, rows, norm, shares, network)
            if gaussian:
                rows = 1
                store(h, 0, convert(sqrt(norm), x.dtype))
            units, positive = probe_units if index == last else width, full(0, uint32)
            if not activate and index <= last:
                state, positive = _fair_coins(state, width)
                units = width if left else max(int(largest(positive)), 1)
            q = norm * weight_std**2 + bias_std**2
            for unit in range(0, units, 2):
                state, even, odd = _two_units(weights, state, h, rows)
                even, odd = even * (weight_std * weights.unit), odd * (weight_std * weights.unit)
                if bias_std:
                    state, first, second = next_pair(biases, state)
                    even = even + convert(first, x.dtype) * (bias_std * biases.unit)
                    odd = odd + convert(second, x.dtype) * (bias_std * biases.unit)
                if tie:
                    least = convert(q * tie, x.dtype)
                    even, odd = without_tie(even, least), without_tie(odd, least)
                store(z, unit * LANES, even)
                store(z, (unit + 1) * LANES, odd)
            store(firsts, min(index, len(firsts) - 1) * count + network, convert(load(z, 0), float64))
            if index > last:
                break
            if activate and tie and rows == 1 and not bias_std:
                _activate_two_values(activate, z, h, units, pair)
            elif activate:
                call(activate, (z, h, units * LANES))
            else:
                for unit in range(units):
                    side = if_less(unit, convert(positive, x.dtype), full(right, x.dtype), left)
                    store(h, unit * LANES, absolute(load(z, unit * LANES)) * side)
            if probe and index == last:
                store(probed, 0, q)
                call(probe, (z, h, units, LANES, slopes, probed))
                store(for_mixing, _MEAN * count + network, load(probed, 0))
                store(for_mixing, _SCATTER * count + network, load(probed, LANES))
            rows = min(units, width)


class FusedNetworks:
    """The forward pass of one ensemble. What every block shares is prepared once."""

    def __init__(self, plan: ChainPlan) -> None:
        chain, self._plan = plan.chain, plan
        self._probed, self._fourth_powers = not has_exact_mixing(plan.ending), needs_fourth_powers(plan.ending)
        self._shared = (
            compiled_law(chain.weight_law),
            # Without biases their law is moot, and the weights' own needs no other machine code.
            compiled_law(chain.bias_law if chain.bias_variance else chain.weight_law),
            np.array([(each.width, each.weight_variance**0.5, each.bias_variance**0.5) for each in plan.layers]),
            slopes_for(plan.ending) if self._probed else NO_SLOPES,
            chain.weight_law.rotation_invariant,
            TIE if plan.drops_ties else 0.0,
        )
        self._share_sums = len(SHARE_SUMS) if keeps_share_sums(plan.ensemble) else 0
        self._in_type = cache(self._arguments_in)

    def _arguments_in(self, dtype: type) -> tuple[Any, ...]:
        phi, rows = self._plan.chain.nonlinearity, self._plan.inputs.rows
        x = np.empty(0, dtype) if rows is None else rows[0].astype(dtype)
        sides = phi.sides if phi.homogeneous else None
        if sides:
            activation = 0, float(sides[0]), float(sides[1])
        else:
            activation = compiled_activation(phi, x.dtype).address, 0.0, 0.0
        probe = compiled_probe(phi, x.dtype).address if self._probed else 0
        return *self._shared, x, activation, (probe, self._plan.probe_units, self._fourth_powers)

    def _run(self, networks: range, dtype: type) -> list[np.ndarray]:
        plan, maps = self._plan, len(self._plan.layers)
        sizes = maps, maps if plan.ensemble.by_layer else 1, 3, self._share_sums
        arrays = [np.empty((rows, 1, len(networks))) for rows in sizes]
        _networks(*self._in_type(dtype), (*plan.ensemble.key_words, networks.start, 0, 0, _STREAM), *arrays)
        return arrays

    def __call__(self, networks: range) -> Trace:
        """A block's first networks, in whole lanes. None depends on those after it."""
        plan, last = self._plan, self._plan.chain.depth - 1
        low, high = FLOAT32_NORMS
        norms, firsts, for_mixing, shares = self._run(networks, np.float32 if plan.suits_float32 else np.float64)
        in_range = plan.ensemble.is_moderate and not any_outside(norms, low, high)
        if plan.suits_float32 and not in_range:  # the networks that left float32's range take their float64 values
            kept = ((norms == 0) | ((norms >= low) & (norms < high))).all(axis=0)
            pairs = zip((norms, firsts, for_mixing, shares), self._run(networks, np.float64), strict=True)
            norms, firsts, for_mixing, shares = (np.where(kept, single, double) for single, double in pairs)
        trace = ChainTrace(plan.ensemble)
        for index in range(last if in_range and not trace.keeps_kernel(0) else 0, last + 2):
            fourth = for_mixing[_ROOT_FOURTH] if self._fourth_powers and index == last else None
            trace.enter(index, norms[index], fourth, shares if len(shares) else None, checked=in_range)
        if self._probed:
            trace.probe = Probe(plan.probe_units, for_mixing[_MEAN], for_mixing[_SCATTER])
        trace.preactivations, trace.output = list(firsts[:-1]), firsts[-1:]
        return trace

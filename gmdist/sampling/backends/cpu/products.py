"""The fused CPU layer: each weight is made in a register, used at once, and never stored in a matrix.

Arrays are (unit, input, network), contiguous, and the number of networks is a multiple of LANES.
"""

from typing import Any

import numpy as np
from numpy import float32, uint32

from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, convert, full, load, store
from gmdist.sampling.backends.cpu.generator import next_pair, philox

#: One stream serves this many consecutive units of one network.
UNITS_PER_STREAM = 64
_LANE_INDEX = np.arange(LANES, dtype=uint32)
#: With several inputs, the weights of this many rows are kept while every input uses them.
ROWS_AT_ONCE = 64


@inline
def start_stream(address: Any, network: int, unit: int) -> Any:
    """The generator's state for each of the networks from `network` on, at the group of units that holds `unit`."""
    key0, key1, first_network, first_unit, tile, stream = address
    networks = load(_LANE_INDEX, 0) + (first_network + network)
    group = full((first_unit + unit) // UNITS_PER_STREAM, uint32)
    return philox(networks, group, full(tile, uint32), full(stream, uint32), key0, key1)


@inline
def aligned(size: int, dtype: Any) -> np.ndarray:
    """At least `size` zeros that start on a cache line of 64 bytes."""
    spare = np.zeros(size + LANES, dtype)
    return spare[(64 - spare.ctypes.data % 64) % 64 // spare.itemsize :]


@inline
def copy_lanes(source: np.ndarray, at: int, stride: int, target: np.ndarray, to: int, step: int, rows: int) -> None:
    for row in range(rows):
        store(target, to + row * step, convert(load(source, at + row * stride), target.dtype))


@inline
def two_units(law: Any, state: Any, h: np.ndarray, rows: int) -> Any:
    """The next state, and two weighted sums of the first `rows` lanes of `h`."""
    even = odd = full(0.0, h.dtype)
    for row in range(rows):
        state, first, second = next_pair(law, state)
        value = load(h, row * LANES)
        even = even + convert(first, h.dtype) * value
        odd = odd + convert(second, h.dtype) * value
    return state, even, odd


@inline
def _put(out: np.ndarray, offset: int, value: Any, add: bool) -> None:
    store(out, offset, load(out, offset) + value if add else value)


@kernel
def one_input(law: Any, h: np.ndarray, scale: float, out: np.ndarray, address: Any, add: bool) -> None:
    fan_in, width, networks = len(h), len(out), h.shape[2]
    packed = aligned(fan_in * LANES, out.dtype)
    scale *= law.unit
    for network in range(0, networks, LANES):
        copy_lanes(h, network, networks, packed, 0, LANES, fan_in)
        for group in range(0, width, UNITS_PER_STREAM):
            state = start_stream(address, network, group)
            for unit in range(group, min(group + UNITS_PER_STREAM, width), 2):
                state, even, odd = two_units(law, state, packed, fan_in)
                _put(out, unit * networks + network, even * scale, add)
                if unit + 1 < width:
                    _put(out, (unit + 1) * networks + network, odd * scale, add)


@inline
def triple_of(inputs: int, triple: int) -> tuple[int, int]:
    """The first input of a triple, and how many it has. They are shared evenly, as 3 + 2 + 2 beats 3 + 3 + 1."""
    triples = (inputs + 2) // 3
    first = (triple * inputs) // triples
    return first, (triple + 1) * inputs // triples - first


@inline
def pack_triples(h: np.ndarray, top: int, network: int, packed: np.ndarray, room: int, rows: int) -> None:
    """Copy some rows of 16 networks to (triple, row, input of the triple), where each triple has `room` rows."""
    _, inputs, networks = h.shape
    for triple in range((inputs + 2) // 3):
        first, count = triple_of(inputs, triple)
        for i in range(count):
            source = (top * inputs + first + i) * networks + network
            copy_lanes(h, source, inputs * networks, packed, (triple * room * 3 + i) * LANES, 3 * LANES, rows)


@inline
def two_by_three(weights: np.ndarray, w: int, packed: np.ndarray, p: int, rows: int, count: int) -> Any:
    """Two units at `count` inputs: as many float32 sums as fit in the registers. Float64 takes a unit at a time."""
    a0 = a1 = a2 = b0 = b1 = b2 = full(0.0, packed.dtype)
    if packed.itemsize == 8:
        return _one_by_three(weights, w, packed, p, rows), _one_by_three(weights, w + LANES, packed, p, rows)
    if count < 3:
        for row in range(rows):
            a = convert(load(weights, w + 2 * row * LANES), packed.dtype)
            b = convert(load(weights, w + (2 * row + 1) * LANES), packed.dtype)
            x, y = load(packed, p + 3 * row * LANES), load(packed, p + (3 * row + 1) * LANES)
            a0, b0, a1, b1 = a0 + a * x, b0 + b * x, a1 + a * y, b1 + b * y
        return (a0, a1, a2), (b0, b1, b2)
    for row in range(rows):
        a = convert(load(weights, w + 2 * row * LANES), packed.dtype)
        b = convert(load(weights, w + (2 * row + 1) * LANES), packed.dtype)
        at = p + 3 * row * LANES
        x, y, z = load(packed, at), load(packed, at + LANES), load(packed, at + 2 * LANES)
        a0, b0, a1, b1, a2, b2 = a0 + a * x, b0 + b * x, a1 + a * y, b1 + b * y, a2 + a * z, b2 + b * z
    return (a0, a1, a2), (b0, b1, b2)


@inline
def _one_by_three(weights: np.ndarray, w: int, packed: np.ndarray, p: int, rows: int) -> Any:
    a0 = a1 = a2 = full(0.0, packed.dtype)
    for row in range(rows):
        a, at = convert(load(weights, w + 2 * row * LANES), packed.dtype), p + 3 * row * LANES
        a0, a1, a2 = a0 + a * load(packed, at), a1 + a * load(packed, at + LANES), a2 + a * load(packed, at + 2 * LANES)
    return a0, a1, a2


@inline
def _put_three(out: np.ndarray, offset: int, sums: Any, scale: float, count: int, add: bool) -> None:
    _put(out, offset, sums[0] * scale, add)
    if count > 1:
        _put(out, offset + out.shape[2], sums[1] * scale, add)
    if count > 2:
        _put(out, offset + 2 * out.shape[2], sums[2] * scale, add)


@kernel
def many_inputs(law: Any, h: np.ndarray, scale: float, out: np.ndarray, address: Any, add: bool) -> None:
    """As `one_input`, but a cache-sized patch of weights is kept while every input uses it."""
    (fan_in, inputs, networks), width = h.shape, len(out)
    packed = aligned((inputs + 2) * fan_in * LANES, out.dtype)
    weights = aligned(UNITS_PER_STREAM * min(fan_in, ROWS_AT_ONCE) * LANES, float32)
    scale, triples = scale * law.unit, (inputs + 2) // 3
    for network in range(0, networks, LANES):
        pack_triples(h, 0, network, packed, fan_in, fan_in)
        for group in range(0, width, UNITS_PER_STREAM):
            state = start_stream(address, network, group)
            units = min(UNITS_PER_STREAM, width - group)
            for top in range(0, fan_in, ROWS_AT_ONCE):
                rows = min(ROWS_AT_ONCE, fan_in - top)
                for pair in range((units + 1) // 2 * rows):
                    state, first, second = next_pair(law, state)
                    store(weights, 2 * pair * LANES, first)
                    store(weights, (2 * pair + 1) * LANES, second)
                for triple in range(triples):
                    (i, count), source = triple_of(inputs, triple), (triple * fan_in + top) * 3 * LANES
                    for unit in range(0, units, 2):
                        even, odd = two_by_three(weights, unit * rows * LANES, packed, source, rows, count)
                        offset = ((group + unit) * inputs + i) * networks + network
                        _put_three(out, offset, even, scale, count, add or top > 0)
                        if unit + 1 < units:
                            _put_three(out, offset + inputs * networks, odd, scale, count, add or top > 0)

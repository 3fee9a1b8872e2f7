"""The instructions that are linear in the kernels: sums over channels, over taps, over paths and over tokens."""

from typing import Any

from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, full, load
from gmdist.theory.kernels.layered.cpu.lookup import (
    entry_scales,
    get,
    listed,
    of_column,
    of_row,
    product,
    put,
    row_scales,
    shared_product,
)


@kernel
def gram(arena: Any, tables: Any, sides: Any, plane: Any, channels: int) -> None:
    zero = full(0.0, arena.dtype)
    for i in range(plane.height):
        row, target = row_scales(tables, sides, plane, i, channels), plane.target + i * plane.pitch
        for j in range(plane.width):
            p, q = entry_scales(tables, plane, row, j, channels)
            if channels == 3:  # colour images, for which a loop would cost more than the sum
                total = product(sides, p, q) + product(sides, p + 1, q + 1) + product(sides, p + 2, q + 2)
            else:
                total = zero
                for k in range(channels):
                    total = total + product(sides, p + k, q + k)
            put(arena, target + j, total)
            if plane.to_ntk:
                put(arena, target + j + plane.to_ntk, zero)


@kernel
def given_gram(arena: Any, tables: Any, sides: Any, plane: Any, products: Any, stride: int) -> None:
    """From `products`, which BLAS made. They are over (p, q, lane), with this stride in p."""
    for i in range(plane.height):
        p, q = listed(tables, plane.down + 2 * i), listed(tables, plane.down + 2 * i + 1)
        row, target = (i if sides.row_step else p, q), plane.target + i * plane.pitch
        for j in range(plane.width):
            p, q = entry_scales(tables, plane, row, j, 1)
            put(arena, target + j, load(products, p * stride + q * LANES))
            if plane.to_ntk:
                put(arena, target + j + plane.to_ntk, full(0.0, arena.dtype))


@inline
def _factors(sides: Any, i: Any, start: Any, gain: Any) -> Any:
    """Of a Linear: its weight, its bias, and what the NTK gets beside the gain times the new NNGP."""
    if start < 0:  # it only copies
        zero = full(0.0, gain.dtype)
        return zero + 1.0, zero, zero
    bias = shared_product(sides, i, start + 1)
    return shared_product(sides, i, start), bias, shared_product(sides, i, start + 2) - bias * gain


@inline
def _row_start(tables: Any, at: Any, source: Any, pitch: Any) -> Any:
    row = listed(tables, at)
    return 0 if row < 0 else source + row * pitch  # padding is the arena's row of zeros


@inline
def _sum_down(arena: Any, tables: Any, taps: Any, count: Any, source: Any, width: Any, pitch: Any) -> None:
    """Into the arena's row of partial sums."""
    for tap in range(taps, taps + count, 3):
        a, b = _row_start(tables, tap, source, pitch), _row_start(tables, tap + 1, source, pitch)
        c = _row_start(tables, tap + 2, source, pitch)
        if tap == taps:
            for j in range(width):
                put(arena, pitch + j, get(arena, a + j) + get(arena, b + j) + get(arena, c + j))
        else:
            for j in range(width):
                put(arena, pitch + j, get(arena, a + j) + get(arena, b + j) + get(arena, c + j) + get(arena, pitch + j))


@inline
def _three_across(arena: Any, tables: Any, at: Any, pitch: Any) -> Any:
    """From the row of partial sums. Padding is −1, and so reads the last of the zeros before that row."""
    first, second = get(arena, pitch + listed(tables, at)), get(arena, pitch + listed(tables, at + 1))
    return first + second + get(arena, pitch + listed(tables, at + 2))


@inline
def _sum_across(arena: Any, tables: Any, at: Any, count: Any, pitch: Any) -> Any:
    total = _three_across(arena, tables, at, pitch)
    for tap in range(at + 3, at + count, 3):
        total = total + _three_across(arena, tables, tap, pitch)
    return total


@inline
def _sum_taps(arena: Any, tables: Any, sides: Any, plane: Any, down: Any, across: Any, read: Any, gain: Any) -> None:
    weight, bias, ntk_bias = _factors(sides, 0, plane.start, gain)
    source, pitch = plane.source, plane.pitch
    for i in range(plane.height):
        taps, row = plane.down + i * down, plane.target + i * pitch
        _sum_down(arena, tables, taps, down, source, read, pitch)
        for j in range(plane.width):
            put(arena, row + j, _sum_across(arena, tables, plane.across + j * across, across, pitch) * weight + bias)
        if plane.to_ntk:
            _sum_down(arena, tables, taps, down, source + plane.to_ntk, read, pitch)
            for j in range(plane.width):
                total = _sum_across(arena, tables, plane.across + j * across, across, pitch)
                put(arena, row + j + plane.to_ntk, total * weight + (get(arena, row + j) * gain + ntk_bias))


@kernel
def sum_taps(arena: Any, tables: Any, sides: Any, plane: Any, down: int, across: int, read: int, gain: float) -> None:
    """A filter or a pool with this many taps `down` and `across`, on a source whose rows have `read` entries."""
    if down == across == 3:  # the usual case is compiled apart, with no loops over taps
        _sum_taps(arena, tables, sides, plane, 3, 3, read, full(gain, arena.dtype))
    else:
        _sum_taps(arena, tables, sides, plane, down, across, read, full(gain, arena.dtype))


@kernel
def scale(arena: Any, sides: Any, plane: Any, gain: float) -> None:
    gains = full(gain, arena.dtype)
    for i in range(plane.height):
        weight, bias, ntk_bias = _factors(sides, i, plane.start, gains)
        for entry in range(i * plane.pitch, i * plane.pitch + plane.width):
            nngp, ntk = get(arena, plane.source + entry) * weight + bias, entry + plane.to_ntk
            put(arena, plane.target + entry, nngp)
            if plane.to_ntk:
                put(arena, plane.target + ntk, get(arena, plane.source + ntk) * weight + (nngp * gains + ntk_bias))


@kernel
def add(arena: Any, sides: Any, plane: Any, other: int) -> None:
    for i in range(plane.height):
        a, b = shared_product(sides, i, plane.start), shared_product(sides, i, plane.start + 1)
        for kind in range(2 if plane.to_ntk else 1):
            row = kind * plane.to_ntk + i * plane.pitch
            for entry in range(row, row + plane.width):
                put(arena, plane.target + entry, get(arena, plane.source + entry) * a + get(arena, other + entry) * b)


@kernel
def normalise(arena: Any, tables: Any, sides: Any, plane: Any) -> None:
    for i in range(plane.height):
        row = row_scales(tables, sides, plane, i, 1)
        source, target = plane.source + i * plane.pitch, plane.target + i * plane.pitch
        for j in range(plane.width):
            p, q = entry_scales(tables, plane, row, j, 1)
            factor = product(sides, p, q)
            put(arena, target + j, get(arena, source + j) * factor)
            if plane.to_ntk:
                put(arena, target + j + plane.to_ntk, get(arena, source + j + plane.to_ntk) * factor)


@inline
def _attention_weight(sides: Any, at: Any, of_the_row: bool) -> Any:
    return of_row(sides, at) if of_the_row else of_column(sides, at)


@kernel
def mix(arena: Any, sides: Any, at: Any, size: Any, source: Any, target: Any, of_the_row: bool) -> None:
    """target = A sourceᵀ, in blocks of 4 × 2 that stay in registers. At an edge, a block repeats its last row."""
    zero, last = full(0.0, arena.dtype), size - 1
    for j in range(0, size, 2):
        j1 = min(j + 1, last)
        left, right = source + j * size, source + j1 * size
        for i in range(0, size, 4):
            i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = zero
            for k in range(size):
                x, y = get(arena, left + k), get(arena, right + k)
                a = _attention_weight(sides, at + i * size + k, of_the_row)
                b = _attention_weight(sides, at + i1 * size + k, of_the_row)
                c = _attention_weight(sides, at + i2 * size + k, of_the_row)
                d = _attention_weight(sides, at + i3 * size + k, of_the_row)
                a0, a1, b0, b1 = a0 + a * x, a1 + a * y, b0 + b * x, b1 + b * y
                c0, c1, d0, d1 = c0 + c * x, c1 + c * y, d0 + d * x, d1 + d * y
            for row, first, second in ((i, a0, a1), (i1, b0, b1), (i2, c0, c1), (i3, d0, d1)):
                put(arena, target + row * size + j, first)
                put(arena, target + row * size + j1, second)

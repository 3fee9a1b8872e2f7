"""The compiled loop that runs a schedule's instructions. It is compiled once for each precision, for all networks."""

from typing import Any

import numpy as np

from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, full, store
from gmdist.theory.kernels.layered.cpu import instructions as codes
from gmdist.theory.kernels.layered.cpu.activations import activate
from gmdist.theory.kernels.layered.cpu.lookup import (
    Plane,
    Sides,
    get,
    listed,
    of_column,
    of_row,
    product,
    put,
    scales_at,
)


@inline
def _gram(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, target: Any) -> None:
    zero, channels = full(0.0, arena.dtype), layout.per_position
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), target + i * plane.pitch + j
            total = zero
            for k in range(channels):
                total = total + product(sides, p + k, q + k)
            put(arena, entry, total)
            if plane.to_ntk:
                put(arena, entry + plane.to_ntk, zero)


@inline
def _factors(sides: Any, layouts: Any, instruction: Any) -> Any:
    """Of a Linear: its weight, its bias, and what the NTK gets beside the gain times the new NNGP."""
    one, zero = full(1.0, sides.rows.dtype), full(0.0, sides.rows.dtype)
    if instruction.operation < 0:
        return one, zero, zero
    at = layouts[instruction.operation].start
    bias = product(sides, at + 1, at + 1)
    return product(sides, at, at), bias, product(sides, at + 2, at + 2) - bias * instruction.gain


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
def _sum(arena: Any, tables: Any, plane: Any, instruction: Any, source_width: Any, factors: Any) -> None:
    """A filter's or a pool's taps, down and then across."""
    (weight, bias, ntk_bias), gain = factors, full(instruction.gain, arena.dtype)
    source, down, across, pitch = instruction.source, instruction.taps_down, instruction.taps_across, plane.pitch
    for i in range(plane.height):
        taps, row = plane.down + i * down, instruction.target + i * pitch
        _sum_down(arena, tables, taps, down, source, source_width, pitch)
        for j in range(plane.width):
            put(arena, row + j, _sum_across(arena, tables, plane.across + j * across, across, pitch) * weight + bias)
        if plane.to_ntk:
            _sum_down(arena, tables, taps, down, source + plane.to_ntk, source_width, pitch)
            for j in range(plane.width):
                total = _sum_across(arena, tables, plane.across + j * across, across, pitch)
                put(arena, row + j + plane.to_ntk, total * weight + (get(arena, row + j) * gain + ntk_bias))


@inline
def _scale(arena: Any, plane: Any, instruction: Any, factors: Any) -> None:
    (weight, bias, ntk_bias), gain = factors, full(instruction.gain, arena.dtype)
    source, target = instruction.source, instruction.target
    for i in range(plane.height):
        for entry in range(i * plane.pitch, i * plane.pitch + plane.width):
            nngp, ntk = get(arena, source + entry) * weight + bias, entry + plane.to_ntk
            put(arena, target + entry, nngp)
            if plane.to_ntk:
                put(arena, target + ntk, get(arena, source + ntk) * weight + (nngp * gain + ntk_bias))


@inline
def _add(arena: Any, sides: Any, plane: Any, at: Any, instruction: Any) -> None:
    a, b = product(sides, at, at), product(sides, at + 1, at + 1)
    source, other, target = instruction.source, instruction.other, instruction.target
    for kind in range(2 if plane.to_ntk else 1):
        for i in range(plane.height):
            row = kind * plane.to_ntk + i * plane.pitch
            for entry in range(row, row + plane.width):
                put(arena, target + entry, get(arena, source + entry) * a + get(arena, other + entry) * b)


@inline
def _normalise(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), i * plane.pitch + j
            factor = product(sides, p, q)
            put(arena, target + entry, get(arena, source + entry) * factor)
            if plane.to_ntk:
                put(arena, target + entry + plane.to_ntk, get(arena, source + entry + plane.to_ntk) * factor)


@inline
def _load_or_store(arena: Any, tables: Any, plane: Any, instruction: Any) -> None:
    """Storing adds to what is there, since a pool's windows come in parts."""
    for kind in range(2 if plane.to_ntk else 1):
        source, target = instruction.source + kind * plane.to_ntk, instruction.target + kind * plane.to_ntk
        for i in range(plane.height):
            for j in range(plane.width):
                entry, address = i * plane.pitch + j, listed(tables, plane.down + i) + listed(tables, plane.across + j)
                if instruction.code == codes.LOAD:
                    put(arena, target + entry, get(arena, source + address))
                else:
                    put(arena, target + address, get(arena, target + address) + get(arena, source + entry))


@inline
def _attention_weight(sides: Any, at: Any, of_the_row: bool) -> Any:
    return of_row(sides, at) if of_the_row else of_column(sides, at)


@inline
def _mix(arena: Any, sides: Any, at: Any, size: Any, source: Any, target: Any, of_the_row: bool) -> None:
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


@inline
def _on_a_store(arena: Any, sides: Any, layouts: Any, instruction: Any, kinds: Any, to_ntk: Any) -> None:
    for kind in range(kinds):
        target, size = instruction.target + kind * to_ntk, instruction.size
        if instruction.code == codes.CLEAR:
            for entry in range(target, target + size):
                put(arena, entry, full(0.0, arena.dtype))
        else:  # A (A′ Kᵀ)ᵀ = A K A′ᵀ
            at = layouts[instruction.operation].start
            _mix(arena, sides, at, size, target, instruction.other, False)
            _mix(arena, sides, at, size, instruction.other, target, True)


@inline
def _on_a_plane(arena: Any, sides: Any, layouts: Any, code: Any, instruction: Any, down: Any, across: Any) -> None:
    """`down` and `across` are the plane's two classes."""
    tables, source, target = code.tables, instruction.source, instruction.target
    first, second = instruction.down + 2 * down, instruction.across + 2 * across
    plane = Plane(
        listed(tables, first),
        listed(tables, first + 1),
        listed(tables, second),
        listed(tables, second + 1),
        code.pitch,
        code.to_ntk * (code.kinds - 1),
    )
    layout = layouts[instruction.operation]
    if instruction.code == codes.ACTIVATE:
        activate(arena, tables, sides, plane, layout, source, target)
    elif instruction.code == codes.SUM:
        source_width = listed(tables, instruction.source_across + 2 * across + 1)
        _sum(arena, tables, plane, instruction, source_width, _factors(sides, layouts, instruction))
    elif instruction.code == codes.SCALE:
        _scale(arena, plane, instruction, _factors(sides, layouts, instruction))
    elif instruction.code == codes.GRAM:
        _gram(arena, tables, sides, plane, layout, target)
    elif instruction.code == codes.ADD:
        _add(arena, sides, plane, layout.start, instruction)
    elif instruction.code == codes.NORMALISE:
        _normalise(arena, tables, sides, plane, layout, source, target)
    else:
        _load_or_store(arena, tables, plane, instruction)


@kernel
def run(
    code: codes.Code,
    layouts: np.ndarray,
    rows: np.ndarray,
    is_one_row: bool,
    columns: np.ndarray,
    arena: np.ndarray,
    out: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Each of `rows` against `columns`, into `out` over (row, output, kind, lane) and `bounds` over (row, lane)."""
    instructions, error_bound = code.instructions, 2 * code.pitch
    for row in range(len(rows)):
        sides = Sides(rows[row], columns, is_one_row)
        put(arena, error_bound, full(0.0, arena.dtype))
        for stage in code.stages:
            for at in range(stage.first, stage.planes):
                _on_a_store(arena, sides, layouts, instructions[at], code.kinds, code.to_ntk)
            for down in range(stage.classes_down):
                for across in range(stage.classes_across):
                    for at in range(stage.planes, stage.after):
                        _on_a_plane(arena, sides, layouts, code, instructions[at], down, across)
            for at in range(stage.after, stage.end):
                _on_a_store(arena, sides, layouts, instructions[at], code.kinds, code.to_ntk)
        for output, entry in enumerate(code.outputs):
            for kind in range(code.kinds):
                at = (row * len(code.outputs) + output) * code.kinds + kind
                store(out, at * LANES, get(arena, entry + kind * code.to_ntk))
        store(bounds, row * LANES, get(arena, error_bound))

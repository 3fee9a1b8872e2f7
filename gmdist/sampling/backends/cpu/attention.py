"""Softmax attention on the CPU. A library would spend longer starting on each small matrix than this takes."""

import math
from typing import Any

import numpy as np

from gmdist.runtime.elementary import at_least, decay
from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, full, load, store
from gmdist.sampling.backends.cpu.products import aligned, copy_lanes


@inline
def _product(matrix: np.ndarray, rows: int, vector: np.ndarray, length: int, out: np.ndarray) -> None:
    """Four rows at a time, so that each load of the vector serves four. The arrays have room for the last four."""
    step = length * LANES
    for row in range(0, rows, 4):
        a = b = c = d = full(0.0, out.dtype)
        for along in range(0, step, LANES):
            x, at = load(vector, along), row * step + along
            a, b = a + x * load(matrix, at), b + x * load(matrix, at + step)
            c, d = c + x * load(matrix, at + 2 * step), d + x * load(matrix, at + 3 * step)
        store(out, row * LANES, a)
        store(out, (row + 1) * LANES, b)
        store(out, (row + 2) * LANES, c)
        store(out, (row + 3) * LANES, d)


@inline
def _exponentiate(scores: np.ndarray, count: int) -> Any:
    """In place, from the highest, so that nothing overflows. Returns the sum."""
    highest, total = full(-math.inf, scores.dtype), full(0.0, scores.dtype)
    for at in range(0, count * LANES, LANES):
        highest = at_least(load(scores, at), highest)
    for at in range(0, count * LANES, LANES):
        share = decay(highest - load(scores, at))
        store(scores, at, share)
        total = total + share
    return total


@kernel
def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, out: np.ndarray) -> None:
    """Arrays are (head, channel, position, column), and the columns fill whole lanes."""
    heads, d, positions, columns = out.shape
    channel_step = positions * columns
    vector, shares = aligned((d + 3) * LANES, out.dtype), aligned((positions + 3) * LANES, out.dtype)
    by_position = aligned((positions + 3) * d * LANES, out.dtype)
    by_channel = aligned((d + 3) * positions * LANES, out.dtype)
    for head in range(heads):
        for column in range(0, columns, LANES):
            start = head * d * channel_step + column
            for channel in range(d):
                at = start + channel * channel_step
                copy_lanes(keys, at, columns, by_position, channel * LANES, d * LANES, positions)
                copy_lanes(values, at, columns, by_channel, channel * positions * LANES, LANES, positions)
            for own in range(start, start + channel_step, columns):
                for channel in range(d):
                    store(vector, channel * LANES, load(queries, own + channel * channel_step) * scale)
                _product(by_position, positions, vector, d, shares)
                inverse = 1.0 / _exponentiate(shares, positions)
                _product(by_channel, d, shares, positions, vector)
                for channel in range(d):
                    store(out, own + channel * channel_step, load(vector, channel * LANES) * inverse)

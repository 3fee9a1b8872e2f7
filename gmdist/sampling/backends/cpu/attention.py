"""Softmax attention on the CPU. A library would spend longer starting on each small matrix than this takes."""

import math
from typing import Any

import numpy as np

from gmdist.runtime.elementary import at_least, decay
from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, full, load, store
from gmdist.sampling.backends.cpu.products import aligned, copy_lanes


@inline
def _dot(left: np.ndarray, at: int, right: np.ndarray, right_at: int, count: int) -> Any:
    """In two sums, so that one addition need not wait for the last."""
    even = odd = full(0.0, left.dtype)
    for step in range(0, (count - 1) * LANES, 2 * LANES):
        even = even + load(left, at + step) * load(right, right_at + step)
        odd = odd + load(left, at + step + LANES) * load(right, right_at + step + LANES)
    if count % 2:
        even = even + load(left, at + (count - 1) * LANES) * load(right, right_at + (count - 1) * LANES)
    return even + odd


@kernel
def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, out: np.ndarray) -> None:
    """Arrays are (head, channel, position, column), and the columns fill whole lanes."""
    heads, d, positions, columns = out.shape
    channel_step = positions * columns
    query, shares = aligned(d * LANES, out.dtype), aligned(positions * LANES, out.dtype)
    by_position, by_channel = aligned(positions * d * LANES, out.dtype), aligned(d * positions * LANES, out.dtype)
    for head in range(heads):
        for column in range(0, columns, LANES):
            start = head * d * channel_step + column
            for channel in range(d):
                at = start + channel * channel_step
                copy_lanes(keys, at, columns, by_position, channel * LANES, d * LANES, positions)
                copy_lanes(values, at, columns, by_channel, channel * positions * LANES, LANES, positions)
            for own in range(start, start + channel_step, columns):
                copy_lanes(queries, own, channel_step, query, 0, LANES, d)
                highest, total = full(-math.inf, out.dtype), full(0.0, out.dtype)
                for other in range(positions):
                    score = _dot(query, 0, by_position, other * d * LANES, d) * scale
                    store(shares, other * LANES, score)
                    highest = at_least(score, highest)
                for other in range(0, positions * LANES, LANES):
                    share = decay(highest - load(shares, other))
                    store(shares, other, share)
                    total = total + share
                inverse = 1.0 / total
                for channel in range(d):
                    mean = _dot(shares, 0, by_channel, channel * positions * LANES, positions) * inverse
                    store(out, own + channel * channel_step, mean)

"""The least time that Myrtle-5's arithmetic can take on one core: a count of operations, over the core's peak rate."""

import time

import numba
import numpy as np

from gmdist.runtime.lanes import LANES, load, store

#: The entries K(p, q) of one pair of 32 × 32 images, in each of its four convs.
ENTRIES = (32**4, 32**4, 16**4, 8**4)
#: The degree of a polynomial that gives the arc-cosine to the type's own precision.
DEGREE = {"float64": 15, "float32": 5}


def operations_an_entry(kind, dtype):
    """In one conv and its ReLU. An addition, a product, a fused multiply-add and a square root each count as one."""
    box_sum, to_correlation, root, assemble, to_covariance = 4, 2, 2, 2, 2
    nngp = box_sum + to_correlation + root + DEGREE[dtype] + assemble + to_covariance
    # The NTK has its own box sum, gains the NNGP, and is multiplied by the slope, which has the same arc-cosine.
    return nngp if kind == "nngp" else nngp + box_sum + 3


def operations(kind, dtype):
    """For one pair, with the products of three channels at the start, and one addition an entry in each pool."""
    pools = sum(ENTRIES[1:]) * (1 if kind == "nngp" else 2)
    return 3 * ENTRIES[0] + sum(ENTRIES) * operations_an_entry(kind, dtype) + pools


def _multiply_adds(chains):
    @numba.njit(fastmath={"contract"})
    def loop(values, steps):
        a, b, c, d = load(values, 0), load(values, 16), load(values, 32), load(values, 48)
        e, f, g, h = load(values, 64), load(values, 80), load(values, 96), load(values, 112)
        i, j, k, m = load(values, 128), load(values, 144), load(values, 160), load(values, 176)
        half = values[0]
        for _ in range(steps):
            a, b, c = a * half + half, b * half + half, c * half + half
            if chains > 3:
                d, e, f = d * half + half, e * half + half, f * half + half
            if chains > 6:
                g, h, i = g * half + half, h * half + half, i * half + half
                j, k, m = j * half + half, k * half + half, m * half + half
        store(values, 16, a + b + c + d + e + f + g + h + i + j + k + m)

    return loop


def peak_rate(dtype, steps=10_000_000):
    """Fused multiply-adds a second. Independent chains hide their latency, as long as they all fit in registers."""
    rates = []
    for chains in (3, 6, 12):
        loop, values = _multiply_adds(chains), np.full(12 * LANES, 0.5, dtype)
        loop(values, 1)
        for _ in range(3):
            start = time.process_time()
            loop(values, steps)
            rates.append(steps * chains * LANES / (time.process_time() - start))
    return max(rates)

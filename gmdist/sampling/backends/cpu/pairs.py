"""What the CPU reads off pairs of inputs. Arrays are (unit, input, network), as in `products`."""

from typing import Any

import numpy as np

from gmdist.runtime.elementary import at_least, at_most
from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, absolute, any_above, convert, full, if_less, load, sqrt, store
from gmdist.sampling.backends.cpu.products import aligned

#: A unit vector whose entries have no simple ratios, so that units of 0 and 1 seldom project alike.
_DIRECTION = np.log([2, 3, 5, 7, 11, 13]) / np.linalg.norm(np.log([2, 3, 5, 7, 11, 13]))


@inline
def _shadow(h: np.ndarray, at: int, first_unit: int) -> Any:
    """The size of a projection of a few alternate units. Inputs are at least as far apart as their shadows."""
    total = full(0.0, h.dtype)
    for number in range(min(len(_DIRECTION), (len(h) - first_unit + 1) // 2)):
        total = total + load(h, (first_unit + 2 * number) * h.shape[1] * h.shape[2] + at) * _DIRECTION[number]
    return absolute(total)


@inline
def _apart(shadows: np.ndarray, i: int, even: Any, odd: Any) -> Any:
    """The squared distance from two shadows to those of input i."""
    a, b = even - load(shadows, 2 * i * LANES), odd - load(shadows, (2 * i + 1) * LANES)
    return a * a + b * b


@inline
def _squared_distance(h: np.ndarray, first: int, second: int, sign: float, scale: Any) -> Any:
    total, stride = full(0.0, h.dtype), h.shape[1] * h.shape[2]
    for unit in range(len(h)):
        step = (load(h, unit * stride + second) - load(h, unit * stride + first) * sign) * scale
        total = total + step * step
    return total


@kernel
def nearest(
    h: np.ndarray, norms: np.ndarray, offset: float, signed: bool, tie: float, far: float, out: np.ndarray
) -> tuple[float, bool]:
    """`out` gets the three tensors of `Backend.nearest`, and the rest is returned.

    Two shadows of each input rule out nearly every pair, at a cost that does not grow with the width.
    """
    _, inputs, networks = h.shape
    shadows, tiny = aligned(2 * inputs * LANES, h.dtype), np.finfo(h.dtype).tiny
    least_gaps, twins = full(far, h.dtype), full(0.0, h.dtype)
    for network in range(0, networks, LANES):
        for j in range(inputs):
            at = j * networks + network
            even, odd = _shadow(h, at, 0), _shadow(h, at, 1)
            store(shadows, 2 * j * LANES, even)
            store(shadows, (2 * j + 1) * LANES, odd)
            size = at_least(convert(load(norms, at) + offset, h.dtype), tiny)
            reach, gap = size * (far * far), full(far, h.dtype)
            partner = factor = full(0.0, h.dtype)
            closest = reach
            for i in range(j):  # without a branch, since most inputs have no neighbour at all
                closest = at_most(closest, _apart(shadows, i, even, odd))
            candidates = j if any_above(reach - closest, 0.0) else 0
            for i in range(candidates):
                if not any_above(if_less(_apart(shadows, i, even, odd), reach, gap, 0.0), 0.0):
                    continue
                for sign in range(1, -2 if signed else 0, -2):
                    distance = sqrt(_squared_distance(h, i * networks + network, at, sign, 1.0 / sqrt(size)))
                    distance = if_less(distance, tie, 0.0, distance)
                    partner = if_less(distance, gap, i, partner)
                    factor = if_less(distance, gap, if_less(0.0, distance, 0.0, sign), factor)
                    gap = at_most(gap, distance)
            least_gaps, twins = at_most(least_gaps, if_less(0.0, gap, gap, far)), twins + absolute(factor)
            store(out, at, gap)
            store(out, norms.size + at, partner)
            store(out, 2 * norms.size + at, factor)
    store(shadows, 0, least_gaps)
    return shadows[:LANES].min(), any_above(twins, 0.0)


@kernel
def copy_twins(values: np.ndarray, partners: np.ndarray, factors: np.ndarray) -> None:
    """See `Backend.copy_twins`."""
    units, inputs, networks = values.shape
    for j in range(inputs):
        for first in range(0, networks, LANES):
            if not any_above(absolute(load(factors, j * networks + first)), 0.0):
                continue
            for network in range(first, first + LANES):
                partner, factor = int(partners[j, network]), factors[j, network]
                if factor == 0:
                    continue
                for unit in range(units):
                    values[unit, j, network] = values[unit, partner, network] * factor

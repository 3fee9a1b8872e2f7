"""Activations on planes. `packing.py` lays out the numbers that each form reads at a position, in the order shown."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from gmdist.runtime.elementary import at_least, at_most
from gmdist.runtime.jit import INLINE, inline
from gmdist.runtime.lanes import absolute, copy_sign, full, if_less, sqrt
from gmdist.theory.kernels import cpu_loops, hermite
from gmdist.theory.kernels.layered.cpu.instructions import ARC_COSINE, ERF, GELU, STEP
from gmdist.theory.kernels.layered.cpu.lookup import get, of_column, of_row, product, put, scales_at

#: `cpu_loops.SAME`, for float32.
SAME_IN_FLOAT32 = 1e-6


def _by_precision(in_float32: Any, in_float64: Any) -> Callable[[Any], Any]:
    """A compiled function that gives the one of two constants that suits some lanes."""

    def choose(like: Any) -> Any:
        raise TypeError("only compiled code can call this")

    @overload(choose, strict=False, jit_options=INLINE)
    def _(like: Any) -> Any:
        constant = in_float32 if like.dtype.bitwidth == 32 else in_float64
        return lambda like: constant

    return choose


def _fitted(function: Callable[[np.ndarray], np.ndarray], end: float, terms: tuple[int, int]) -> Callable[[Any], Any]:
    """A function on (0, end) as a polynomial, lowest power first, with an even number of terms for each precision."""
    fits = (Chebyshev.interpolate(function, count - 1, (0, end)).convert(kind=Polynomial) for count in terms)
    return _by_precision(*(tuple(each.coef.tolist()) for each in fits))


_same = _by_precision(SAME_IN_FLOAT32, cpu_loops.SAME)
#: With u = 1 − cos θ: (sin θ − θ cos θ) / u^(3/2), and θ / √u.
_remainder = _fitted(cpu_loops.remainder_ratio, 1, (6, 14))
_angle = _fitted(lambda u: 2 * np.arcsin(np.sqrt(u / 2)) / np.sqrt(u), 1, (8, 16))
#: asin(x) / x, in x².
_arcsine = _fitted(lambda square: np.arcsin(np.sqrt(square)) / np.sqrt(square), 0.25, (6, 12))


@inline
def _polynomial(x: Any, coefficients: Any) -> Any:
    """By Horner's rule in x², for the even and the odd terms apart, since one chain would wait on each step."""
    square, last = x * x, len(coefficients) - 1
    even, odd = full(coefficients[last - 1], x.dtype), full(coefficients[last], x.dtype)
    for k in range(last - 2, 0, -2):
        even, odd = even * square + coefficients[k - 1], odd * square + coefficients[k]
    return odd * x + even


@inline
def _snapped_size(c: Any) -> Any:
    size = absolute(c)
    return if_less(1 - _same(c), size, 1.0, size)


@inline
def _correlation(arena: Any, entry: Any, sides: Any, p: Any, q: Any) -> Any:
    c = get(arena, entry) * product(sides, p, q)
    return copy_sign(_snapped_size(c), c)


@inline
def _arc_cosine(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    """(inverse, size), and one slope before the first position. `cpu_loops` has the formula's source."""
    kink, negative = full(layout.kink, arena.dtype), full(-layout.opposite, arena.dtype)
    slope = product(sides, layout.start - 1, layout.start - 1)
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), i * plane.pitch + j
            c = get(arena, source + entry) * product(sides, p, q)
            size, side = _snapped_size(c), if_less(c, 0.0, negative, 1.0)
            u = 1.0 - size
            root = sqrt(u) * kink
            after = side * size + root * u * _polynomial(u, _remainder(u))
            put(arena, target + entry, after * product(sides, p + 1, q + 1))
            if plane.to_ntk:
                slopes = side - if_less(c, 0.0, 0.0 - root, root) * _polynomial(u, _angle(u))
                put(arena, target + entry + plane.to_ntk, get(arena, source + entry + plane.to_ntk) * slope * slopes)


@inline
def _step(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    """(inverse, size). The correlation falls in proportion to the angle, and no gradient passes."""
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), i * plane.pitch + j
            c = _correlation(arena, source + entry, sides, p, q)
            u = 1.0 - absolute(c)
            fall = sqrt(u) * _polynomial(u, _angle(u)) * ((1 - layout.opposite) / math.pi)
            put(
                arena,
                target + entry,
                if_less(c, 0.0, fall + layout.opposite, 1.0 - fall) * product(sides, p + 1, q + 1),
            )
            if plane.to_ntk:
                put(arena, target + entry + plane.to_ntk, full(0.0, arena.dtype))


@inline
def _arcsine_ratio(x: Any) -> Any:
    """asin(x) / x. Past a half, asin |x| = π/2 − 2 asin √((1 − |x|) / 2)."""
    size = at_most(absolute(x), 1.0)
    square = if_less(size, 0.5, size * size, 0.5 - 0.5 * size)
    ratio = _polynomial(square, _arcsine(x))
    return if_less(size, 0.5, ratio, (math.pi / 2 - 2.0 * sqrt(square) * ratio) / size)


@inline
def _erf_or_gelu(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    """(inverse, size, √share, 1 − share, slope). A variance q has the share q / (q + ½) for erf and q / (q + 1) for gelu.

    These are the `product`s of the two activations and of their derivatives, in the angle whose sine is c √(shares).
    """
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), i * plane.pitch + j
            c = _correlation(arena, source + entry, sides, p, q)
            roots, a, b = product(sides, p + 2, q + 2), of_row(sides, p + 3), of_column(sides, q + 3)
            sine, apart = c * roots, (1.0 - c) * (1.0 + c)
            ratio = _arcsine_ratio(sine)
            after, slopes = c * ratio, ratio
            if layout.form == GELU or plane.to_ntk:
                slopes = secant = 1.0 / sqrt(apart + c * c * (a + b - a * b))
                if layout.form == GELU:
                    angle = sine * ratio + math.pi / 2
                    after = roots * (apart + c * c * (a + b)) * secant + c * angle
                    slopes = angle + sine * secant * (a + b + a * secant * b * secant)
            put(arena, target + entry, after * product(sides, p + 1, q + 1))
            if plane.to_ntk:
                slopes = slopes * product(sides, p + 4, q + 4)
                put(arena, target + entry + plane.to_ntk, get(arena, source + entry + plane.to_ntk) * slopes)


@inline
def _every_other_term(square: Any, sides: Any, p: Any, q: Any, count: Any) -> Any:
    total = full(0.0, square.dtype)
    for k in range(count):
        total = total * square + product(sides, p + k, q + k)
    return total


@inline
def _rest_bound(c: Any, rests: Any) -> Any:
    """The most that the terms past MAX_TERMS can add. The floor keeps the power clear of denormals, which are slow."""
    power = at_least(absolute(c), 0.9)
    for _ in range(_SQUARINGS):
        power = power * power
    return power * rests


_SQUARINGS = int(math.log2(hermite.MAX_TERMS))


@inline
def _series(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    """(inverse; then for φ and for φ′: the even terms and the odd ones, highest first, and the share left out).

    It is Mehler's formula, as in `hermite.py`. The arena keeps the largest bound on any entry's error.
    """
    bounds = 2 * plane.pitch
    for i in range(plane.height):
        for j in range(plane.width):
            (p, q), entry = scales_at(tables, plane, layout, i, j), i * plane.pitch + j
            c, at = _correlation(arena, source + entry, sides, p, q), 1
            for kind in range(2 if plane.to_ntk else 1):
                evens, odds = layout.terms[kind, 0], layout.terms[kind, 1]
                total = _every_other_term(c * c, sides, p + at, q + at, evens)
                total = total + c * _every_other_term(c * c, sides, p + at + evens, q + at + evens, odds)
                at += evens + odds + 1
                if layout.is_cut[kind]:
                    bound = _rest_bound(c, product(sides, p + at - 1, q + at - 1))
                    put(arena, bounds, at_least(get(arena, bounds), bound))
                if kind:
                    total = total * get(arena, source + entry + plane.to_ntk)
                put(arena, target + entry + kind * plane.to_ntk, total)


@inline
def activate(arena: Any, tables: Any, sides: Any, plane: Any, layout: Any, source: Any, target: Any) -> None:
    if layout.form == ARC_COSINE:
        _arc_cosine(arena, tables, sides, plane, layout, source, target)
    elif layout.form == STEP:
        _step(arena, tables, sides, plane, layout, source, target)
    elif layout.form == ERF or layout.form == GELU:  # noqa: SIM109
        _erf_or_gelu(arena, tables, sides, plane, layout, source, target)
    else:
        _series(arena, tables, sides, plane, layout, source, target)

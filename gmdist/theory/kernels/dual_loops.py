"""The compiled loops of `hermite.py`, `integrals.py` and `cells.py`. Each works on 16 numbers at a time."""

import math
from typing import Any

import numpy as np
from numpy import float64

from gmdist.runtime.elementary import at_least, at_most, polynomial
from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, full, load, nearest, store, two_to

#: A Gaussian integral ends at this many standard deviations, and is cut at least this often.
REACH, _GAUSSIAN_STEP = 12.5, 2.5
#: Panels of this width follow the last Hermite polynomial, whose wavelength is about the same.
HERMITE_STEP = 0.25
NODES, WEIGHTS = np.polynomial.legendre.leggauss(LANES)
#: Of the Hermite table's spline.
DEGREE = 7
#: A series ends where |c| to its power is below this.
_LAST_POWER = 1e-13
#: The columns whose coefficients stay in cache while every row passes.
_COLUMNS = 64
_EXP2 = tuple(math.log(2) ** k / math.factorial(k) for k in reversed(range(14)))
#: Over (bit, lane): the bits of each lane's number.
_BITS = (np.arange(LANES) >> np.arange(4)[:, None] & 1).astype(float)


@inline
def _sum(values: Any, scratch: np.ndarray) -> float:
    store(scratch, 0, values)
    total = 0.0
    for lane in range(0, LANES, 4):
        total += (scratch[lane] + scratch[lane + 1]) + (scratch[lane + 2] + scratch[lane + 3])
    return total


@inline
def _density(g: Any) -> Any:
    exponent = g * g * (-0.5 / math.log(2))
    whole = nearest(exponent)
    return two_to(whole) * polynomial(exponent - whole, _EXP2) * (1 / math.sqrt(2 * math.pi))


@inline
def _piece_at(edges: np.ndarray, z: float) -> int:
    return min(max(int(np.searchsorted(edges, z)) - 1, 0), len(edges) - 2)


@inline
def _piece_end(edges: np.ndarray, piece: int, mean: float, std: float) -> float:
    """The g at which mean + std g leaves the piece, as g grows. The outermost pieces never end."""
    edge = piece + (std > 0)
    return (edges[edge] - mean) / std if 0 < edge < len(edges) - 1 else math.inf


@inline
def _select(coefficients: np.ndarray, piece: int, y: float, out: np.ndarray) -> None:
    """A piece's polynomial in x, at the parameter y."""
    count = coefficients.shape[1]
    total = full(0.0, float64)
    for k in range(count - 1, -1, -1):
        total = total * y + load(coefficients, (piece * count + k) * LANES)
    store(out, 0, total)


@inline
def _values(edges: np.ndarray, piece: int, powers: np.ndarray, mean: float, std: float, g: Any) -> Any:
    low, high = edges[piece], edges[piece + 1]
    x = (g * std + (mean - (low + high) / 2)) * (2 / (high - low))
    x = at_least(at_most(x, 1.0), -1.0)  # rounding can carry it far out of a very short piece
    square, even, odd = x * x, full(0.0, float64), full(0.0, float64)
    for k in range(LANES - 2, -1, -2):
        even, odd = even * square + powers[k], odd * square + powers[k + 1]
    return even + odd * x


@kernel
def mean_products(
    edges: np.ndarray, pieces: np.ndarray, at: np.ndarray, edges2: np.ndarray, pieces2: np.ndarray, at2: np.ndarray
) -> np.ndarray:
    """E f(mean + std G, y) f₂(mean₂ + std₂ G, y₂), for two `Pieces`. Each row of `at` is a (mean, std, y)."""
    out = np.empty(len(at))
    powers, powers2, scratch = np.empty(LANES), np.empty(LANES), np.empty(LANES)
    for i in range(len(at)):
        mean, std, y = at[i, 0], at[i, 1], at[i, 2]
        mean2, std2, y2 = at2[i, 0], at2[i, 1], at2[i, 2]
        start, total = -REACH, full(0.0, float64)
        piece, piece2 = _piece_at(edges, mean + std * start), _piece_at(edges2, mean2 + std2 * start)
        _select(pieces, piece, y, powers)
        _select(pieces2, piece2, y2, powers2)
        while start < REACH:
            leaves, leaves2 = _piece_end(edges, piece, mean, std), _piece_end(edges2, piece2, mean2, std2)
            end = min(start + _GAUSSIAN_STEP, REACH, leaves, leaves2)
            if end > start:
                half = (end - start) / 2
                g = load(NODES, 0) * half + (start + half)
                both = _values(edges, piece, powers, mean, std, g) * _values(edges2, piece2, powers2, mean2, std2, g)
                total = total + both * _density(g) * (load(WEIGHTS, 0) * half)
                start = end
            if leaves <= start:
                piece += 1 if std > 0 else -1
                _select(pieces, piece, y, powers)
            if leaves2 <= start:
                piece2 += 1 if std2 > 0 else -1
                _select(pieces2, piece2, y2, powers2)
        out[i] = _sum(total, scratch)
    return out


@kernel
def legendre_moments(edges: np.ndarray, pieces: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """∫ f(std g) Pₖ dg over even panels of g, with Pₖ the panel's Legendre polynomials. Over (std, panel, k)."""
    out = np.empty((len(stds), round(2 * REACH / HERMITE_STEP), LANES))
    powers, sums, scratch = np.empty(LANES), np.empty(LANES * LANES), np.empty(LANES)
    for i, std in enumerate(stds):
        start = -REACH
        piece = _piece_at(edges, std * start)
        for panel in range(out.shape[1]):
            middle = start + HERMITE_STEP / 2
            sums[:] = 0
            while start < middle + HERMITE_STEP / 2:
                leaves = _piece_end(edges, piece, 0.0, std)
                end = min((panel + 1) * HERMITE_STEP - REACH, leaves)
                if end > start:
                    half = (end - start) / 2
                    g = load(NODES, 0) * half + (start + half)
                    _select(pieces, piece, 0.0, powers)
                    term = _values(edges, piece, powers, 0.0, std, g) * (load(WEIGHTS, 0) * half)
                    x, before = (g - middle) * (2 / HERMITE_STEP), full(0.0, float64)
                    for k in range(LANES):
                        store(sums, k * LANES, load(sums, k * LANES) + term)
                        before, term = term, x * term * ((2 * k + 1) / (k + 1)) - before * (k / (k + 1))
                    start = end
                piece += leaves <= start
            for k in range(LANES):
                out[i, panel, k] = _sum(load(sums, k * LANES), scratch)
    return out


@kernel
def _coefficients_at(knots: np.ndarray, spline: np.ndarray, x: float, terms: int, out: np.ndarray) -> None:
    """`HermiteTable.coefficients` at one log variance, then zeros. `out` has two lanes' room beyond `terms`."""
    last = min(int(np.searchsorted(knots, x, side="right")), len(spline)) - 1
    weights = out[len(out) - LANES :]
    weights[0] = 1
    for degree in range(1, DEGREE + 1):  # the B-splines that are not zero at x, by de Boor's recurrence
        carried = 0.0
        for k in range(degree):
            left, right = knots[last + k + 1 - degree], knots[last + k + 1]
            share = weights[k] / (right - left)
            weights[k], carried = carried + (right - x) * share, (x - left) * share
        weights[degree] = carried
    first, width = last - DEGREE, spline.shape[1]
    even = odd = 0.0
    for k in range(DEGREE + 1):
        even, odd = even + weights[k] * spline[first + k, 0], odd + weights[k] * spline[first + k, 1]
    squares = full(0.0, float64)
    for start in range(0, terms, LANES):
        total = full(0.0, float64)
        for k in range(DEGREE + 1):
            total = total + load(spline, (first + k) * width + 2 + start) * weights[k]
        store(out, start, total)
        store(out, terms, full(0.0, float64))
        if start + LANES > terms:
            total = load(out, start)
        squares = squares + total * total
    store(weights, 0, squares)
    for lane in range(0, LANES, 2):
        even, odd = even - weights[lane], odd - weights[lane + 1]
    out[terms], out[terms + 1] = math.sqrt(max(even, 0.0)), math.sqrt(max(odd, 0.0))


@kernel
def coefficients(knots: np.ndarray, spline: np.ndarray, logs: np.ndarray, terms: int, out: np.ndarray) -> None:
    """Into `out`, a point after another. It needs two lanes' room at its end."""
    for i, x in enumerate(logs):
        start = i * (terms + 2)
        _coefficients_at(knots, spline, x, terms, out[start : start + terms + 2 * LANES])


@kernel
def mehler_sums(
    knots: np.ndarray,
    spline: np.ndarray,
    c: np.ndarray,
    row_logs: np.ndarray,
    column_logs: np.ndarray,
    most_terms: int,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Σₖ aₖ bₖ cᵏ over (matrix, row, column), and where the terms left out could move that by over `tolerance`."""
    out, doubtful = np.empty(c.shape), np.zeros(c.shape, np.bool_)
    own, others = np.zeros(most_terms + 2 * LANES), np.zeros((_COLUMNS, most_terms + 2 * LANES))
    scratch = np.empty(LANES)
    for m in range(len(c)):
        for start in range(0, c.shape[2], _COLUMNS):
            count = min(_COLUMNS, c.shape[2] - start)
            largest = 0.0
            for i in range(c.shape[1]):
                for j in range(count):
                    largest = max(largest, abs(c[m, i, start + j]))
            needed = math.log(_LAST_POWER) / math.log(min(largest, 0.999))
            terms = min(most_terms, 2 + 2 * int(needed / 2)) if needed >= 0 else most_terms
            for j in range(count):
                _coefficients_at(knots, spline, column_logs[m, start + j], terms, others[j])
            for i in range(c.shape[1]):
                _coefficients_at(knots, spline, row_logs[m, i], terms, own)
                rest = own[terms] ** 2 + own[terms + 1] ** 2
                for j in range(count):
                    x = c[m, i, start + j]
                    rests = rest * (others[j, terms] ** 2 + others[j, terms + 1] ** 2)
                    if rests > tolerance**2 and rests * (x * x) ** terms > tolerance**2:
                        # For equal inputs the series is exact.
                        doubtful[m, i, start + j] = x < 1 or abs(row_logs[m, i] - column_logs[m, start + j]) > 1e-12
                    if not doubtful[m, i, start + j]:
                        out[m, i, start + j] = _sum(_series(x, own, others, j * others.shape[1], terms), scratch)
    return out, doubtful


@inline
def _series(c: float, own: np.ndarray, others: np.ndarray, offset: int, terms: int) -> Any:
    """Lane r sums the terms r, r + 16, and so on."""
    powers, stride = full(1.0, float64), c
    for bit in range(len(_BITS)):
        is_set = load(_BITS, bit * LANES)
        powers, stride = powers * (is_set * stride + (1.0 - is_set)), stride * stride
    total, weight = full(0.0, float64), 1.0
    for start in range(0, terms + 2, LANES):
        total = total + load(own, start) * load(others, offset + start) * weight
        weight *= stride
        if weight < _LAST_POWER:
            break
    return total * powers


@kernel
def polynomial_values(powers: np.ndarray, middle: np.ndarray, scale: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A polynomial in three variables, at (points − middle) scale. The points are over (variable, point)."""
    count = points.shape[1]
    out, block = np.empty(count + LANES), np.zeros((3, LANES))
    for start in range(0, count, LANES):
        for axis in range(3):
            for i in range(min(LANES, count - start)):
                block[axis, i] = (points[axis, start + i] - middle[axis]) * scale[axis]
        x, y, z = load(block, 0), load(block, LANES), load(block, 2 * LANES)
        total = full(0.0, float64)
        for i in range(powers.shape[0] - 1, -1, -1):
            plane = full(0.0, float64)
            for j in range(powers.shape[1] - 1, -1, -1):
                line = full(0.0, float64)
                for k in range(powers.shape[2] - 1, -1, -1):
                    line = line * z + powers[i, j, np.uint64(k)]
                plane = plane * y + line
            total = total * x + plane
        store(out, start, total)
    return out[:count]

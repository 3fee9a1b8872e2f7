"""The Gram matrix HᵀH of a layer, and the shortcuts that it gives when the columns of H are clearly independent.

Cholesky's factor of it is then the R of H = QR, to far more digits than a float32 layer has, and Q = H R⁻¹. That is
several times quicker than `reflections`, which serve every other layer. Arrays are (unit, input, network).
"""

from typing import Any

import numpy as np
from numpy import float64

from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, any_above, convert, full, if_less, load, sqrt, store
from gmdist.sampling.backends.cpu.products import aligned, copy_lanes

#: The rows of a few columns that stay in the nearest cache.
_ROWS = 16
#: A column is clear of the others if at least this share of its squared norm lies outside their span.
_CLEAR = 1e-4


@inline
def _add(total: np.ndarray, index: int, value: Any) -> None:
    store(total, index * LANES, load(total, index * LANES) + value)


@inline
def _add_products(
    packed: np.ndarray, step: int, rows: int, i: int, j: int, count: int, total: np.ndarray, to: int
) -> None:
    """Of packed column i with up to three columns from j on."""
    first = second = third = full(0.0, float64)
    for row in range(0, rows * LANES, LANES):
        value, at = load(packed, i * step + row), j * step + row
        first = first + value * load(packed, at)
        second = second + value * load(packed, at + step)
        third = third + value * load(packed, at + 2 * step)
    _add(total, to, first)
    if count > 1:
        _add(total, to + 1, second)
    if count > 2:
        _add(total, to + 2, third)


@inline
def _lower_gram(h: np.ndarray, network: int, packed: np.ndarray, total: np.ndarray) -> None:
    """Of 16 networks, over (input, earlier input, lane). `packed` has room for some rows of two more columns."""
    units, inputs, networks = h.shape
    step = len(packed) // LANES // (inputs + 2) * LANES
    total[:] = 0
    for top in range(0, units, step // LANES):
        rows = min(step // LANES, units - top)
        for i in range(inputs):
            copy_lanes(h, (top * inputs + i) * networks + network, inputs * networks, packed, i * step, LANES, rows)
            for j in range(0, i + 1, 3):
                # Each count is a constant, so that each gets a loop of its own.
                if j + 2 <= i:
                    _add_products(packed, step, rows, i, j, 3, total, i * inputs + j)
                elif j + 1 <= i:
                    _add_products(packed, step, rows, i, j, 2, total, i * inputs + j)
                else:
                    _add_products(packed, step, rows, i, j, 1, total, i * inputs + j)


@inline
def _room_for(inputs: int) -> Any:
    """For `_lower_gram`. With many inputs the sums leave the cache, so more rows are added to them at once."""
    return aligned((inputs + 2) * (_ROWS if inputs <= 16 else 2 * _ROWS) * LANES, float64), _square(inputs, inputs)


@inline
def _square(rows: int, columns: int) -> np.ndarray:
    return aligned(rows * columns * LANES, float64)


@kernel
def gram(h: np.ndarray, out: np.ndarray) -> None:
    """Σ h hᵀ over units, over (input, input2, network)."""
    _, inputs, networks = h.shape
    packed, total = _room_for(inputs)
    for network in range(0, networks, LANES):
        _lower_gram(h, network, packed, total)
        for i in range(inputs):
            for j in range(inputs):
                store(out, (i * inputs + j) * networks + network, load(total, (max(i, j) * inputs + min(i, j)) * LANES))


@inline
def _cholesky(lower: np.ndarray, inverse: np.ndarray, m: int) -> bool:
    """Turn a Gram matrix into L = Rᵀ, and find L⁻¹. Returns whether every column of 16 networks is clear."""
    for i in range(m):
        for j in range(i + 1):
            rest = load(lower, (i * m + j) * LANES)
            for k in range(j):
                rest = rest - load(lower, (i * m + k) * LANES) * load(lower, (j * m + k) * LANES)
            store(lower, (i * m + j) * LANES, rest / load(lower, (j * m + j) * LANES) if j < i else sqrt(rest))
    for j in range(m):
        # The share of column j that lies outside the others' span is 1 / (G_jj · (G⁻¹)_jj).
        squares = inverse_squares = full(0.0, float64)
        for k in range(j + 1):
            squares = squares + load(lower, (j * m + k) * LANES) * load(lower, (j * m + k) * LANES)
        for i in range(j, m):
            rest = full(1.0 if i == j else 0.0, float64)
            for k in range(j, i):
                rest = rest - load(lower, (i * m + k) * LANES) * load(inverse, (k * m + j) * LANES)
            entry = rest / load(lower, (i * m + i) * LANES)
            store(inverse, (i * m + j) * LANES, entry)
            inverse_squares = inverse_squares + entry * entry
        if any_above(if_less(squares * inverse_squares, 1 / _CLEAR, 0.0, 1.0), 0.0):  # a NaN is not less
            return False
    return True


@kernel
def triangular_factor(h: np.ndarray, out: np.ndarray) -> int:
    """As in `reflections`, until it meets networks whose columns are not clear. Returns how many it has done."""
    _, m, networks = h.shape
    (packed, lower), inverse = _room_for(m), _square(m, m)
    for network in range(0, networks, LANES):
        _lower_gram(h, network, packed, lower)
        if not _cholesky(lower, inverse, m):
            return network
        for i in range(m):
            for j in range(i + 1):
                store(out, (j * m + i) * networks + network, load(lower, (i * m + j) * LANES))
    return networks


@inline
def _cross(h: np.ndarray, y: np.ndarray, network: int, total: np.ndarray) -> None:
    """Hᵀ Y of 16 networks, over (column of Y, column of H, lane)."""
    (units, m, networks), columns = h.shape, y.shape[1]
    total[:] = 0
    for top in range(0, units, _ROWS):
        for c in range(columns):
            for j in range(0, m, 2):
                even = odd = full(0.0, h.dtype)
                step = networks if j + 1 < m else 0
                for row in range(top, min(top + _ROWS, units)):
                    value, at = load(y, (row * columns + c) * networks + network), (row * m + j) * networks + network
                    even, odd = even + value * load(h, at), odd + value * load(h, at + step)
                _add(total, c * m + j, convert(even, float64))
                if step:
                    _add(total, c * m + j + 1, convert(odd, float64))


@kernel
def replace_projection(h: np.ndarray, wanted: np.ndarray, y: np.ndarray) -> int:
    """Add Q (wanted − Qᵀ y) to `y`, for the thin Q of H. It stops and returns as `triangular_factor` does."""
    (units, m, networks), columns = h.shape, y.shape[1]
    (packed, lower), inverse, cross = _room_for(m), _square(m, m), _square(columns, m)
    missing, mixer = _square(1, m), aligned(columns * m * LANES, h.dtype)
    for network in range(0, networks, LANES):
        _lower_gram(h, network, packed, lower)
        if not _cholesky(lower, inverse, m):
            return network
        _cross(h, y, network, cross)
        for c in range(columns):
            for i in range(m):  # Qᵀ y = L⁻¹ Hᵀ y
                rest = convert(load(wanted, (i * columns + c) * networks + network), float64)
                for j in range(i + 1):
                    rest = rest - load(inverse, (i * m + j) * LANES) * load(cross, (c * m + j) * LANES)
                store(missing, i * LANES, rest)
            for j in range(m):  # Q = H L⁻ᵀ
                total = full(0.0, float64)
                for i in range(j, m):
                    total = total + load(inverse, (i * m + j) * LANES) * load(missing, i * LANES)
                store(mixer, (c * m + j) * LANES, convert(total, h.dtype))
        for row in range(units):
            for c in range(columns):
                at = (row * columns + c) * networks + network
                value = load(y, at)
                for j in range(m):
                    value = value + load(h, (row * m + j) * networks + network) * load(mixer, (c * m + j) * LANES)
                store(y, at, value)
    return networks

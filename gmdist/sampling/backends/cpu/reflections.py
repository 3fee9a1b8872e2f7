"""Householder reflections across lanes. LAPACK spends longer starting on a small matrix than these take to finish.

Arrays are (unit, input, network), as in `products`. The QR factor is from Householder, "Unitary triangularization of a
nonsymmetric matrix", JACM 5 (1958). The uniform orthogonal matrix is from Stewart, "The efficient generation of random
orthogonal matrices with an application to condition estimators", SIAM J. Numer. Anal. 17 (1980).
"""

from typing import Any

import numpy as np
from numpy import float64

from gmdist.runtime.jit import inline, kernel
from gmdist.runtime.lanes import LANES, absolute, convert, copy_sign, full, if_less, load, sqrt, store
from gmdist.sampling.backends.cpu.products import aligned, copy_lanes
from gmdist.sampling.backends.cpu.sums import squared_norm


@inline
def _make_mirror(x: np.ndarray, at: int, rows: int) -> Any:
    """Turn x into v, such that I − v vᵀ takes x to the first axis. Returns where on that axis."""
    first, norm = convert(load(x, at), float64), sqrt(squared_norm(x, at, LANES, rows))
    image = copy_sign(norm, first) * -1.0
    scale = convert(if_less(1e-149, norm, 1.0 / sqrt(norm * (norm + absolute(first))), 0.0), x.dtype)
    store(x, at, convert(first - image, x.dtype))
    for row in range(at, at + rows * LANES, LANES):
        store(x, row, load(x, row) * scale)
    return image


@inline
def _reflect(mirrors: np.ndarray, v: int, x: np.ndarray, at: int, rows: int, wanted: int) -> None:
    """Only the first `wanted` of the rows are brought up to date."""
    along = full(0.0, x.dtype)
    for row in range(0, rows * LANES, LANES):
        along = along + load(mirrors, v + row) * load(x, at + row)
    for row in range(0, wanted * LANES, LANES):
        store(x, at + row, load(x, at + row) - along * load(mirrors, v + row))


@kernel
def triangular_factor(h: np.ndarray, out: np.ndarray, turned: np.ndarray, first: int) -> None:
    """The R of H = QR, in float64, with no negative diagonal, from the `first` network on. `out` holds zeros.

    Any columns of `turned` are multiplied by the square Q. If H is singular then rounding chooses Q, so only the same
    machine code finds the Q that belongs to R.
    """
    (rows, inputs, networks), rank = h.shape, len(out)
    columns, signs = aligned((rank + 1) * rows * LANES, float64), aligned(rank * LANES, float64)
    for network in range(first, networks, LANES):
        for i in range(inputs):
            at = min(i, rank) * rows * LANES
            copy_lanes(h, i * networks + network, inputs * networks, columns, at, LANES, rows)
            for j in range(min(i, rank)):
                _reflect(columns, (j * rows + j) * LANES, columns, at + j * LANES, rows - j, rows - j)
                entry = load(columns, at + j * LANES) * load(signs, j * LANES)
                store(out, (j * inputs + i) * networks + network, entry)
            if i < rank:
                image = _make_mirror(columns, at + i * LANES, rows - i)
                store(signs, i * LANES, copy_sign(full(1.0, float64), image))
                store(out, (i * inputs + i) * networks + network, absolute(image))
        at, stride = rank * rows * LANES, turned.shape[1] * networks
        for i in range(turned.shape[1]):
            copy_lanes(turned, i * networks + network, stride, columns, at, LANES, rows)
            for j in range(rank - 1, -1, -1):
                store(columns, at + j * LANES, load(columns, at + j * LANES) * load(signs, j * LANES))
                _reflect(columns, (j * rows + j) * LANES, columns, at + j * LANES, rows - j, rows - j)
            copy_lanes(columns, at, LANES, turned, i * networks + network, stride, rows)


@kernel
def rotate(g: np.ndarray, h: np.ndarray, scale: float, out: np.ndarray, widens: bool) -> None:
    """scale · W h, where W is a corner of a uniform orthogonal matrix. `g` is Gaussian, over (span, mirror, network).

    The mirrors that QR would find in a Gaussian matrix are themselves made of independent Gaussian vectors.
    With `widens` they are applied last to first, and otherwise first to last, which is the transpose.
    """
    (span, count, networks), (rows, inputs, _), width = g.shape, h.shape, len(out)
    mirrors, signs = aligned(count * span * LANES, out.dtype), aligned(count * LANES, out.dtype)
    x = aligned(span * LANES, out.dtype)
    for network in range(0, networks, LANES):
        for j in range(count):
            copy_lanes(g, j * networks + network, count * networks, mirrors, j * span * LANES, LANES, span - j)
            image = _make_mirror(mirrors, j * span * LANES, span - j)
            store(signs, j * LANES, convert(copy_sign(full(scale, float64), image), out.dtype))
        for i in range(inputs):
            copy_lanes(h, i * networks + network, inputs * networks, x, 0, LANES, rows)
            for row in range(rows, span):
                store(x, row * LANES, full(0.0, out.dtype))
            for step in range(count):
                j = count - 1 - step if widens else step
                if widens:
                    store(x, j * LANES, load(x, j * LANES) * load(signs, j * LANES))
                wanted = span if step + 1 < count else width  # after the last mirror, only the output is read
                _reflect(mirrors, j * span * LANES, x, j * LANES, span - j, wanted - j)
                if not widens:
                    store(x, j * LANES, load(x, j * LANES) * load(signs, j * LANES))
            copy_lanes(x, 0, LANES, out, i * networks + network, inputs * networks, width)

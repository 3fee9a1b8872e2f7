"""Determinants and inverses of I + M, for many symmetric matrices M that have no negative eigenvalue.

LAPACK spends microseconds on each call. So small matrices are eliminated side by side, one in each vector lane.
"""

import math

import numpy as np

from gmdist.runtime.jit import inline, kernel

_LANES = 32
#: From this size on, LAPACK is quicker.
_LARGE = 48


def log_determinants(matrices: np.ndarray) -> np.ndarray:
    """log det(I + M), for M over (matrix, row, column)."""
    if matrices.shape[1] >= _LARGE:
        return np.maximum(np.linalg.slogdet(matrices + np.eye(matrices.shape[1])).logabsdet, 0)
    return np.asarray(_eliminate(np.ascontiguousarray(matrices), False))


def invert(matrices: np.ndarray) -> np.ndarray:
    """Replace each M of a contiguous array by the inverse of I + M, and return the logarithms of the determinants."""
    if matrices.shape[1] < _LARGE:
        return np.asarray(_eliminate(matrices, True))
    logs = log_determinants(matrices)
    # The diagonal is raised by its rounding error too, so that no vast matrix is singular.
    matrices[:] = np.linalg.inv(matrices + np.eye(matrices.shape[1]) * (1 + 1e-15 * matrices))
    return logs


@kernel
def _eliminate(matrices: np.ndarray, with_inverses: bool) -> np.ndarray:
    """Goodnight's sweep operator on the lower triangle. Sweeping every pivot leaves minus the inverse."""
    count, size = matrices.shape[:2]
    logs, a = np.zeros(count), np.zeros((size, size, _LANES))
    column, scaled, pivots = np.empty((size, _LANES)), np.empty((size, _LANES)), np.empty(_LANES)
    for start in range(0, count, _LANES):
        lanes, products = min(_LANES, count - start), np.ones(_LANES)
        for lane in range(lanes):
            for i in range(size):
                for j in range(i + 1):
                    a[i, j, lane] = matrices[start + lane, i, j] + (i == j)
        for k in range(size):
            for lane in range(lanes):
                pivots[lane] = max(a[k, k, lane], 1.0)  # as it is but for rounding
                if products[lane] > 1e100 or pivots[lane] > 1e100:
                    logs[start + lane] += math.log(products[lane])
                    products[lane] = 1.0
                products[lane] *= pivots[lane]
            _sweep(a, k, 0 if with_inverses else k + 1, pivots, column, scaled, lanes)
        for lane in range(lanes):
            logs[start + lane] += math.log(products[lane])
            for i in range(size * with_inverses):
                for j in range(i + 1):
                    matrices[start + lane, i, j] = matrices[start + lane, j, i] = -a[i, j, lane]
    return logs


@inline
def _sweep(
    a: np.ndarray, k: int, first: int, pivots: np.ndarray, column: np.ndarray, scaled: np.ndarray, lanes: int
) -> None:
    """On the rows and columns from `first` on."""
    for i in range(first, len(a)):
        for lane in range(lanes):
            column[i, lane] = a[max(i, k), min(i, k), lane]
            scaled[i, lane] = column[i, lane] / pivots[lane]
    for i in range(first, len(a)):
        for j in range(first, i + 1):
            for lane in range(lanes):
                a[i, j, lane] -= column[i, lane] * scaled[j, lane]
    if first <= k:
        for i in range(len(a)):
            for lane in range(lanes):
                a[max(i, k), min(i, k), lane] = scaled[i, lane] if i != k else -1 / pivots[lane]

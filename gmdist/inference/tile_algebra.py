"""The steps of a tiled Cholesky factorisation, on NumPy tiles through BLAS or on tensors through torch.

Vectors are rows, so solving with the factor is the same step as finding one more of its rows. A step
overwrites its first argument. BLAS sees each C-ordered tile as its transpose.
"""

from typing import Any

import numpy as np
import torch
from scipy.linalg import blas, lapack


def to_host(tile: Any) -> np.ndarray:
    return tile if isinstance(tile, np.ndarray) else tile.cpu().numpy()


def to_device(values: np.ndarray, device: str) -> Any:
    """Always a copy."""
    return np.array(values, order="C") if device == "cpu" else torch.tensor(values, device=device)


def subtract(out: Any, left: Any, right: Any, transposed: bool = True) -> Any:
    """out − left · rightᵀ, or out − left · right."""
    if isinstance(out, torch.Tensor):
        return out.addmm_(left, right.T if transposed else right, alpha=-1)
    return blas.dgemm(-1.0, right.T, left.T, 1.0, out.T, trans_a=transposed, overwrite_c=True).T


def subtract_square(out: Any, left: Any) -> Any:
    """The lower triangle of out − left · leftᵀ."""
    if isinstance(out, torch.Tensor):
        return subtract(out, left, left)
    return blas.dsyrk(-1.0, left.T, 1.0, out.T, trans=1, overwrite_c=True).T


def solve(out: Any, factor: Any, transposed: bool = True) -> Any:
    """out · factor⁻ᵀ, or out · factor⁻¹."""
    if isinstance(out, torch.Tensor):
        return torch.linalg.solve_triangular(factor.T if transposed else factor, out, upper=transposed, left=False)
    return blas.dtrsm(1.0, factor.T, out.T, trans_a=transposed, overwrite_b=True).T


def cholesky(tile: Any, noise: float | np.ndarray) -> Any:
    """The factor of the tile with noise added to its diagonal, or None if that is not positive definite."""
    if isinstance(tile, torch.Tensor):
        tile.diagonal().add_(to_device(noise, str(tile.device)) if isinstance(noise, np.ndarray) else noise)
        factor, info = torch.linalg.cholesky_ex(tile)
    else:
        tile[range(len(tile)), range(len(tile))] += noise
        factor, info = lapack.dpotrf(tile.T, overwrite_a=True)
        factor = factor.T
    return None if info else factor


def log_determinant(factor: Any, errors: np.ndarray) -> float | None:
    """None if the factorisation failed, or passed only on a pivot that is near the diagonal's rounding errors."""
    if factor is None:
        return None
    pivots = to_host(factor.diagonal()) ** 2
    return float(np.log(pivots).sum()) if (pivots > 64 * errors).all() else None


def doubled(tile: Any) -> Any:
    return 2 * tile


def products(left: Any, right: Any) -> np.ndarray:
    """left · rightᵀ."""
    return to_host(left @ right.T)


def row_products(left: Any, right: Any) -> np.ndarray:
    """The diagonal of left · rightᵀ."""
    return to_host((left * right).sum(1))

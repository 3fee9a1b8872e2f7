"""The steps of a tiled Cholesky factorisation, on NumPy tiles through BLAS or on tensors through torch.

Vectors are rows, so solving with the factor is the same step as finding one more of its rows. A step
overwrites its first argument. BLAS sees each C-ordered tile as its transpose.
"""

import sys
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


def cholesky(tile: Any, noise: float) -> Any:
    """The factor of tile + noise · I, or None if that is not positive definite."""
    if isinstance(tile, torch.Tensor):
        tile.diagonal().add_(noise)
        factor, info = torch.linalg.cholesky_ex(tile)
    else:
        tile[range(len(tile)), range(len(tile))] += noise
        factor, info = lapack.dpotrf(tile.T, overwrite_a=True)
        factor = factor.T
    return None if info else factor


def log_determinant(factor: Any, variances: np.ndarray) -> float | None:
    """None if the factorisation failed, or passed only on a pivot that is rounding error."""
    if factor is None:
        return None
    pivots = to_host(factor.diagonal()) ** 2
    return float(np.log(pivots).sum()) if (pivots > 64 * sys.float_info.epsilon * variances).all() else None


def squared_norms(tile: Any) -> np.ndarray:
    return to_host((tile * tile).sum(1))

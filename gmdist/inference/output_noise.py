"""A noise for each output. One reduction of the kernel gives every output's likelihood at every noise."""

import numpy as np
from scipy.linalg import lapack

#: Of the noise to the signal.
RATIOS = np.logspace(-11, 3, 141)


def losses_and_scales(kernel: np.ndarray, y: np.ndarray, noises: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus the log likelihood, and the scale that is best, over (noise, output). Both are 0 for a constant output."""
    fits, log_determinants = _fits_and_log_determinants(kernel, y, noises)
    varies = y.any(axis=0)
    losses = len(y) * (1 + np.log(np.where(varies, fits / len(y), 1))) + log_determinants
    # The slight pull towards a ratio of one settles what the data leave open.
    losses = losses / 2 + 0.01 * np.abs(np.log(RATIOS))[:, None]
    return np.where(np.isnan(losses), np.inf, losses * varies), np.sqrt(fits / len(y))


def _fits_and_log_determinants(kernel: np.ndarray, y: np.ndarray, noises: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """yᵀ (K + noise)⁻¹ y and log det (K + noise), with noises along the first axis. NaN where it does not factor.

    K = Q T Qᵀ with T tridiagonal, so K + noise = Q (T + noise) Qᵀ, and T + noise factors in linear time.
    """
    reflectors, diagonal, beside, sizes, _ = lapack.dsytrd(kernel, lower=True, lwork=64 * len(y))
    rotated = lapack.dormqr("L", "T", reflectors[1:, :-1], sizes, y[1:], 64 * (y.shape[1] + 65))[0]  # Q keeps row 0
    pivots = diagonal[:, None, None] + noises[:, None]
    residual, fits = y[0], y[0] ** 2 / pivots[0]
    for row in range(1, len(y)):
        multiplier = beside[row - 1] / pivots[row - 1]
        pivots[row] -= multiplier * beside[row - 1]
        residual = rotated[row - 1] - multiplier * residual
        fits += residual**2 / pivots[row]
    factors = (pivots > 0).all(axis=0)
    return np.where(factors, fits, np.nan), np.log(np.where(factors, pivots, np.nan)).sum(axis=0)


def shared_choices(losses: np.ndarray, rows: int) -> np.ndarray:
    """For each output, the index of a noise that suits it. Few are used, since each needs its own factor."""
    # One nat is within what the rows can tell, and 0.005 for each row is about half a percent of an error.
    regrets = losses - losses.min(axis=0)
    suits = regrets <= max(1.0, 0.005 * rows)
    choices = np.full(losses.shape[1], -1)  # −1 until one is chosen
    choices[~suits.any(axis=0)] = len(losses) - 1  # no noise gave a finite loss
    while (left := choices < 0).any():
        served = suits & left
        # The noise that suits most of the outputs that are left, and among those the one that costs them least.
        choice = np.lexsort([np.where(served, regrets, 0).sum(axis=1), -served.sum(axis=1)])[0]
        choices[served[choice]] = choice
    return choices

"""A noise for each output. One eigendecomposition of the kernel gives every output's likelihood at every noise."""

import numpy as np

#: Of the noise to the signal.
RATIOS = np.logspace(-11, 3, 141)


def losses_and_scales(kernel: np.ndarray, y: np.ndarray, noises: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus the log likelihood, and the scale that is best, over (noise, output). Both are 0 for a constant output."""
    variances, axes = np.linalg.eigh(kernel)
    variances = np.maximum(variances, 0) + noises[:, None]
    square_scales = (1 / variances) @ (axes.T @ y) ** 2 / len(y)
    varies = square_scales > 0
    losses = len(y) * (1 + np.log(np.where(varies, square_scales, 1))) + np.log(variances).sum(axis=1, keepdims=True)
    # The slight pull towards a ratio of one settles what the data leave open.
    return varies * (losses / 2 + 0.01 * np.abs(np.log(RATIOS))[:, None]), np.sqrt(square_scales)


def shared_choices(losses: np.ndarray, rows: int) -> np.ndarray:
    """For each output, the index of a noise that suits it. Few are used, since each needs its own factor."""
    # One nat is within what the rows can tell, and 0.005 for each row is about half a percent of an error.
    regrets = losses - losses.min(axis=0)
    suits, choices = regrets <= max(1.0, 0.005 * rows), np.full(losses.shape[1], -1)
    while (left := choices < 0).any():
        served = suits & left
        choice = np.lexsort([(regrets * served).sum(axis=1), -served.sum(axis=1)])[0]
        choices[served[choice]] = choice
    return choices

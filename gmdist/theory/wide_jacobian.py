"""The squared norm of a chain's gradient in its input, as every hidden layer grows.

The gradient is then Gaussian, with one variance along the input and another across it. The input keeps its few
features, so the norm stays random: λ_along χ²₁ + λ_across χ²_(features − 1), averaged over the outputs.
"""

import math

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network import Activation, Chain
from gmdist.network.laws import law
from gmdist.network.quadrature import unit_mean

#: Nodes in log t, for integrals over the Laplace transform of a variable of mean 1.
_STEP = 0.25
_LOG_T = np.arange(-40, 100, _STEP)


def log_jacobian_norms(chain: Chain, rows: np.ndarray) -> list[tuple[float, float]] | None:
    """For each input, the mean and the variance of the logarithm. None if the limit is not known, or is zero."""
    from gmdist.network.derivative import derivative

    activation = chain.nonlinearity
    is_gaussian = chain.weight_law.rotation_invariant and chain.bias_law.rotation_invariant
    try:
        slope = derivative(activation)
    except GmdistError:  # its mean square is infinite
        return None
    if slope is None or not (is_gaussian or activation.homogeneous):
        return None
    features = rows.shape[1]
    with np.errstate(all="ignore"):
        logs = _log_variances(chain, slope, np.mean(rows**2, axis=1), features)
        return [_log_moments(along, across, features, chain.outputs) for along, across in zip(*logs, strict=True)]


def _log_variances(
    chain: Chain, slope: Activation, mean_squares: np.ndarray, features: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of the output's derivative along each input, and across it. A unit's z and its derivative u are jointly Gaussian.

    Across the input they are independent. Along it, u is z · E[zu] / E z² plus an independent rest.
    """
    phi, gain = chain.nonlinearity, chain.weight_variance
    q = gain * mean_squares + chain.bias_variance_after(features)
    log_along = log_across = np.full(len(q), math.log(gain / features))
    if phi.homogeneous:  # the two are equal, whatever the laws
        log_across = log_across + chain.depth * math.log(gain * phi.side_moment(2))
        log_across = np.where(q > 0, log_across, np.nan)
        return log_across, log_across
    share = np.where(q > 0, gain * mean_squares / q, 0)  # the squared correlation of z and u
    for _ in range(chain.depth):
        power, slope_square, stretch, cross = (
            unit_mean(function, np.maximum(q, 1e-200), law("normal"), 0.0, like)
            for function, like in (
                (lambda z: phi.function(z) ** 2, phi),
                (lambda z: slope.function(z) ** 2, slope),
                (lambda z: (slope.function(z) * z) ** 2, slope),
                (lambda z: phi.function(z) * slope.function(z) * z, slope),
            )
        )
        q, next_q = np.maximum(q, 1e-200), gain * power + chain.limit_bias_variance
        along = gain * ((1 - share) * slope_square + share * stretch / q)
        log_along, log_across = log_along + np.log(along), log_across + np.log(gain * slope_square)
        q, share = next_q, share * (gain * cross / q) * (gain * cross / next_q) / along
    return log_along, log_across


def _log_moments(log_along: float, log_across: float, features: int, outputs: int) -> tuple[float, float]:
    """From the Laplace transform L(t) = E e^(−tX), since log X = ∫ (e^(−t) − e^(−tX)) dt/t.

    If E is exponential, P(E/X > t) = L(t). So log E − log X has that survival function, and E's cumulants are known.
    """
    logs, counts = np.array([log_along, log_across]), np.array([1, features - 1])
    logs, counts = logs[counts > 0], counts[counts > 0]
    log_mean = np.logaddexp.reduce(logs + np.log(counts))
    scaled = 2 * np.exp(_LOG_T[:, None] + logs - log_mean) / outputs
    transform = np.exp(-np.log1p(scaled) @ counts * outputs / 2)
    density = transform * ((scaled / (1 + scaled)) @ counts) * outputs / 2  # of log t
    mean = _STEP * density @ _LOG_T
    variance = _STEP * density @ (_LOG_T - mean) ** 2
    return float(log_mean - np.euler_gamma - mean), float(variance - math.pi**2 / 6)

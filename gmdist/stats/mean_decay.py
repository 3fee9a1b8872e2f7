"""An unbiased estimate of exp(−sV), from a few sums of d i.i.d. terms y ≥ 0 whose expectation is V.

The mean product of k distinct terms is unbiased for Vᵏ. With x = −s and U the terms' mean, these sum to

    T(x) = exp(xU) · Σ xᵏ eₖ(y − U) / (d (d − 1) … (d − k + 1)),

where eₖ are the elementary symmetric polynomials. The logarithm of that series is known to x⁴. That is too little
where one term dominates, so the largest is set apart: with T′ that of the others, T = T′ + x (y T′ − dT′/dx) / d.
"""

from typing import NamedTuple

import numpy as np

from gmdist.stats.bins import ORDER
from gmdist.stats.shares import largest_share


class Decay(NamedTuple):
    """exp(x · rate) times a polynomial in x, for each set of terms."""

    rate: np.ndarray
    #: By their powers.
    coefficients: dict[int, np.ndarray]
    #: The same for about how much is left out: the order x⁵ of the logarithm, and the powers past the last.
    doubt: dict[int, np.ndarray]


def unbiased_decay(mean: np.ndarray, shares: tuple[np.ndarray, ...], count: int) -> Decay:
    """From the mean of `count` terms, and Σp², Σp³ and Σp⁴ of their shares p of the total."""
    top, total, d = largest_share(shares), mean * count, count - 1.0
    u = total * (1 - top) / d
    second, third, fourth = ((each - top**k) * total**k for k, each in enumerate(shares, 2))
    # The others' Σ (y − u)ᵏ, and by Newton's identities the logarithm of their series.
    q2 = second - d * u**2
    q3 = third - 3 * u * q2 - d * u**3
    q4 = fourth - 4 * u * q3 - 6 * u**2 * q2 - d * u**4
    ways = np.cumprod([1.0, *(d - k for k in range(5))])
    square = -q2 / (2 * ways[2])
    logs = {2: square, 3: q3 / (3 * ways[3]), 4: (q2 * q2 / 8 - q4 / 4) / ways[4] - square * square / 2}
    series = np.zeros((ORDER, len(mean)))
    series[0] = 1
    for n in range(2, ORDER):
        series[n] = sum(k / n * each * series[n - k] for k, each in logs.items() if k <= n)
    coefficients = series * (1 - np.arange(ORDER) / count)[:, None]
    lead = (total * top - u) / count
    coefficients[1:] += series[:-1] * lead
    fifth = (np.abs(q4) ** 1.25 / 5 + np.abs(q2 * q3) / d) / ways[5]
    doubt = {5: -fifth, 6: fifth * np.abs(lead), ORDER - 1: -np.abs(coefficients[-1])}  # all positive, since x < 0
    return Decay(u, dict(enumerate(coefficients)), doubt)

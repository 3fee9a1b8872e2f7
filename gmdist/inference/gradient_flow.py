"""An ensemble of infinitely wide networks, part of the way through gradient flow (arXiv:1902.06720, eqs. 14-16).

The loss is half the mean of the squared error over n rows and k outputs, and the learning rate is one. The formulas
are those of `posterior.py`, with (Θ + ridge)⁻¹ replaced by (Θ + ridge)⁻¹ (I − exp(−(Θ + ridge) t / (n k))).
That is a function of each eigenvalue of Θ, so one eigendecomposition serves every time.
"""

import math
import sys
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import eigh

from gmdist.inference.gram import NNGP, OWN, Cross, Gram, rounding
from gmdist.inference.posterior import Spread, Update, tolerance
from gmdist.runtime.memory import require_memory

#: Matrices of n × n that are held at once: the eigenvectors, the NNGP, and two to work in.
_MATRICES = 4


def require_room_for_times(n: int) -> None:
    require_memory(
        "time",
        8.0 * _MATRICES * n * n,
        f"the eigendecomposition for a finite time, of {n:,} training points,",
        "use fewer, or leave time out to predict at convergence",
    )


class GradientFlow:
    """It lives in this process, on the CPU. A point that stands for several equal rows has their number in `counts`."""

    def __init__(self, gram: Gram, y: np.ndarray, ridge: float, counts: np.ndarray | None) -> None:
        # Rows that count c times follow the symmetric matrix √c Θ √c.
        roots = np.ones(len(y)) if counts is None else np.sqrt(counts)
        self._nngp, ntk = gram.matrices(len(gram), both=True)
        ntk *= roots
        ntk *= roots[:, None]
        largest_variance = ntk.diagonal().max()
        values, self._vectors = eigh(ntk.T, overwrite_a=True, check_finite=False, driver="evd")
        self._vectors *= roots[:, None]
        self._targets = self._vectors.T @ y
        self._values_in_loss = float(roots @ roots) * y.shape[1]
        # An eigenvalue that is lost in rounding moves no prediction, but a long time would amplify its rounding.
        # So it is given the rate at which that stays within the tolerance.
        of_entries = rounding(gram.kernel) * largest_variance * math.sqrt(len(y))
        lost_below = max(4 * (of_entries + sys.float_info.epsilon * values[-1]), 1e-300)
        self._rates = np.where(values + ridge > lost_below, values + ridge, lost_below / tolerance(gram))

    @cached_property
    def _rotated_nngp(self) -> np.ndarray:
        """Only a spread needs it."""
        return np.asarray(self._vectors.T @ self._nngp @ self._vectors)

    def _gains(self, time: float) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(-np.expm1(-self._rates * (time / self._values_in_loss)) / self._rates)

    def updates(self, crosses: Sequence[Cross], times: Sequence[float], spread: Spread) -> list[Update]:
        """One for each time."""
        kinds = np.concatenate([cross.matrices() for cross in crosses], axis=1)
        gains = [self._gains(time) for time in times]
        learnt = np.hstack([each[:, None] * self._targets for each in gains])
        means = np.hsplit(np.linalg.multi_dot([kinds[OWN], self._vectors, learnt]), len(times))
        if spread is None:
            return [Update(mean, None) for mean in means]
        # The two sides are those of `Posterior`, in the basis of the eigenvectors.
        rotated, twice_nngp, updates = kinds[OWN] @ self._vectors, 2 * kinds[NNGP] @ self._vectors, []
        for mean, each in zip(means, gains, strict=True):
            left = rotated * each
            right = twice_nngp - left @ self._rotated_nngp
            updates.append(Update(mean, np.einsum("ij,ij->i", left, right) if spread == "variance" else left @ right.T))
        return updates

"""Curves that level off: y^(1/power) = constant + b/x + c/x².

That is how a cumulant (power 1) or a squared distance (power 2) depends on one layer's width while others stay narrow.
Over a short range, a small constant looks just like a bend in a power law that falls for ever.
"""

import math

import numpy as np
from scipy.special import chdtrc

from gmdist.stats.power_laws import QUANTILE, RATIOS_AHEAD, Curve, Fit

_POWERS = np.array([0.5, 1.0, 2.0])
#: How much more χ² than a bent power law's a plateau may have, by its number of terms. With two, it has one fewer, and
#: chance passes this once in a hundred. With three it must do better, as its constant also stands in for higher terms.
_EXTRA_MISFIT = {2: 6.6, 3: -4.0}


class Plateau:
    """Weighted least squares, with this many terms of the series."""

    def __init__(self, curve: Curve, power: float, terms: int) -> None:
        self.curve, self._power, self.terms = curve, power, terms
        roots = self._root(curve.y)
        errors = roots * curve.relative_errors / power
        design = np.vander(curve.x[-1] / curve.x, terms, increasing=True) / errors[:, None]
        self._solve = np.linalg.pinv(design)
        self._coefficients = self._solve @ (roots / errors)
        self.misfit = float(np.sum((roots / errors - design @ self._coefficients) ** 2))
        self.dof = len(curve) - terms
        self._constant, self._constant_se = self._coefficients[0], np.linalg.norm(self._solve[0])

    def _root(self, y: np.ndarray | float) -> np.ndarray:
        return np.power(y / self.curve.y[-1], 1 / self._power)

    @property
    def is_adequate(self) -> bool:
        return not self.dof or chdtrc(self.dof, self.misfit) > 0.01

    @property
    def is_above_zero(self) -> bool:
        return bool(self._constant > QUANTILE * self._constant_se)

    def crossing(self, level: float, errors: float = 0.0) -> float:
        """Where the curve, moved by this many standard errors, falls under `level` for good past the last point."""
        # A negative constant is a plateau too, of a signed statistic that passes through zero.
        if abs(self._constant) + errors * self._constant_se >= self._root(level):
            return math.inf
        basis = np.vander(1 / RATIOS_AHEAD, self.terms, increasing=True)
        roots = basis @ self._coefficients + errors * np.linalg.norm(basis @ self._solve, axis=1)
        return float(self.curve.x[-1] * RATIOS_AHEAD[roots >= self._root(level)].max(initial=1))


def plateaus(curve: Curve) -> list[Plateau]:
    """With two terms and with three, each through as many of the last points as it describes."""
    if len(curve) < 3:
        return []
    power = _POWERS[np.argmin(np.abs(_POWERS + Fit(curve[-3:]).slope))]  # the nearest to how the curve falls
    found = []
    for terms in _EXTRA_MISFIT:
        fits = (Plateau(curve[first:], power, terms) for first in range(len(curve) - 2))
        if longest := next((fit for fit in fits if fit.is_adequate), None):
            found.append(longest)
    return found


def visible_plateau(curve: Curve) -> Plateau | None:
    """The fit that describes most points, if it needs its constant and holds its own against a bent power law."""
    best = max((fit for fit in plateaus(curve) if fit.dof), key=lambda fit: len(fit.curve), default=None)
    if best and best.is_above_zero and best.misfit < Fit(best.curve, 1).misfit + _EXTRA_MISFIT[best.terms]:
        return best
    return None

"""Splitting: networks in the tail are copied at less weight, so that a few hundred stand for billions."""

import numpy as np

from gmdist.theory.atoms import Atoms

#: Networks are spread evenly over the decades of probability, down to these in the upper and in the lower tail.
DEEPEST, _DEEPEST_BELOW = 1e-9, 1e-5
#: The shares of the networks for: the bulk, the two tails, and where the size's first and second moments lie.
_SHARES = np.array([0.3, 0.4, 0.1, 0.1, 0.1])
#: Copying adds noise, so it waits until the networks are worth less than this share of their number.
_LEAST_EFFICIENCY = 0.8


def split(law: Atoms, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
    """Which `count` networks go on, and their masses; or None if they may all stay as they are."""
    order = np.argsort(law.logs, kind="stable")
    logs, masses = law.logs[order], law.masses[order]
    above = np.cumsum(masses[::-1])[::-1][np.searchsorted(logs, logs)]
    below = np.cumsum(masses)[np.searchsorted(logs, logs, "right") - 1]
    sizes = np.exp(logs - logs[-1])
    aims = np.array([np.ones_like(sizes), 1 / (above + DEEPEST), 1 / (below + _DEEPEST_BELOW), sizes, sizes**2])
    worth = _SHARES / (aims @ masses) @ aims
    shares = masses * worth
    if count == len(logs) and count * (shares @ shares) < 1 / _LEAST_EFFICIENCY:
        return None
    kept = evenly_chosen(shares, count, rng.random())
    new_masses = np.maximum(1 / worth[kept], 1e-200)
    return order[kept], new_masses / new_masses.sum()


def evenly_chosen(shares: np.ndarray, count: int, offset: float) -> np.ndarray:
    """Systematic resampling: each index comes as often as its share asks, to within one."""
    totals = np.cumsum(shares)
    return np.searchsorted(totals, (np.arange(count) + offset) / count * totals[-1]).clip(max=len(shares) - 1)

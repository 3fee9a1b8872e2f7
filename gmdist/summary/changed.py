"""Whether outputs are still a network's own.

xarray keeps a Dataset's attributes and its other variables through `draws.max("unit")`, or a selection by value.
Theory's values and the low-noise estimates would then describe the network, and the rest the new outputs.
"""

import math
from statistics import NormalDist

import numpy as np
import xarray as xr

from gmdist.sampling.ensemble import Ensemble

_MOST_DRAWS = 100_000
#: Standard errors. A network's own outputs pass this less than once in 10⁹ tests.
_BEYOND_CHANCE = 7


def were_changed(ensemble: Ensemble, draws: xr.Dataset) -> bool:
    """From some shares of the first output that are known exactly, for any tails."""
    if (readout := ensemble.architecture.readout) is None:
        return False

    def first(name: str) -> np.ndarray:
        variable = draws[name].variable
        return np.asarray(variable[(slice(_MOST_DRAWS), *[0] * (variable.ndim - 1))].values, float)

    y = first("output")
    is_alive = (y != 0) & np.isfinite(y)
    if _is_not_the_share(y[is_alive] > 0, 0.5):  # every law is symmetric
        return True
    if not (readout.is_gaussian and (readout.laws.bias_law.rotation_invariant or not readout.bias_variance)):
        return False
    std = np.sqrt(first("readout_variance")[is_alive] + readout.bias_variance)
    sizes = np.abs(y[is_alive])[std > 1e-140] / std[std > 1e-140]  # of a standard normal
    return any(_is_not_the_share(sizes < NormalDist().inv_cdf((1 + share) / 2), share) for share in (0.1, 0.5, 0.9))


def _is_not_the_share(hits: np.ndarray, share: float) -> bool:
    error = math.sqrt(share * (1 - share) * len(hits)) + 0.5  # the half allows for the skew of a small count
    return bool(abs(hits.sum() - share * len(hits)) > _BEYOND_CHANCE * error)

"""The laws of V and U at one input, as the statistics of the mixture share them.

Given the layers before the last hidden one, the output tends to N(0, V) plus its bias as that layer grows. With a
Gaussian readout it is N(0, U) plus its bias at any width, given that layer too.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gmdist.network import Affine
from gmdist.network.quadrature import bias_rule
from gmdist.sampling.ensemble import Ensemble
from gmdist.summary.declaration import PER_INPUT, Missing, Sums, once

if TYPE_CHECKING:
    from gmdist.stats.mixture import GaussianMixture
    from gmdist.summary.site import Part, Site

INFINITE_MIXING = Missing("the mixing variance is infinite")


class Noise(NamedTuple):
    """Of the errors ε of an estimated V, in units of its mean."""

    #: Σε², in the bins of V.
    bins: np.ndarray
    #: Σ|ε|³.
    cubes: float


def binned(part: Part, variance: str, weights: np.ndarray | None = None) -> np.ndarray:
    from gmdist.stats.scale_mixture import scale_sums

    return scale_sums(part.values[variance], part.at.extent(variance), part.folds, weights)


def over_the_mean_of_v(part: Part, values: np.ndarray) -> np.ndarray:
    return values / (part.at.extent("mixing_variance").mean or math.inf)


def _readout_bins(part: Part) -> np.ndarray | None:
    return binned(part, "readout_variance") if part.at.subject.has_gaussian_readout else None


def _noise(part: Part) -> Noise:
    squares = over_the_mean_of_v(part, part.values["mixing_variance_se"]) ** 2
    return Noise(binned(part, "mixing_variance", squares), squares @ np.sqrt(squares))


MIXING_BINS = Sums(PER_INPUT, ("mixing_variance",), lambda part: binned(part, "mixing_variance"))
READOUT_BINS = Sums(PER_INPUT, ("readout_variance",), _readout_bins)
NOISE = Sums(PER_INPUT, ("mixing_variance", "mixing_variance_se"), _noise)


@once
def mean_noise(at: Site) -> np.ndarray:
    """Over replicates: the mean squared error of an estimated V, over the squared mean of V. It needs NOISE."""
    from gmdist.stats.jackknife import replicates

    n = np.maximum(at.moments("mixing_variance").counts, 1)
    noise = at.total(NOISE)
    return np.zeros_like(n) if noise is None else replicates(noise.bins[..., 0].sum(axis=1)) / n


def has_constant_mixing(ensemble: Ensemble | None) -> bool:
    """If nothing random precedes the last hidden layer, V is a constant, and any spread in its estimates is noise."""
    assert ensemble is not None
    return ensemble.architecture.last_hidden_follows_no_chance and ensemble.inputs.rows is not None


def with_bias(readout: Affine, variances: np.ndarray, weights: np.ndarray) -> GaussianMixture:
    from gmdist.stats.mixture import GaussianMixture

    shifts, shift_weights, extra = bias_rule(readout.laws.bias_law, readout.laws.limit_bias_variance)
    return GaussianMixture(variances + extra, weights, shifts, shift_weights)


def without_noise(variances: np.ndarray, weights: np.ndarray, noise: float) -> np.ndarray:
    """Estimates of V, drawn towards their mean until their spread is that of V itself."""
    alive = variances > 0
    if not noise or not alive.any():
        return variances
    mean = np.average(variances[alive], weights=weights[alive])
    spread = weights[alive] @ (variances[alive] - mean) ** 2
    return np.where(alive, mean + (variances - mean) * math.sqrt(1 - noise / spread if spread > noise else 0), 0.0)

"""The characteristic functions of the output and of its limit mixture, and the squared MMDs between them.

Each law is scaled to unit variance first. Arrays are over (replicate, frequency).
"""

import math
from typing import NamedTuple

import numpy as np

from gmdist.network.quadrature import characteristic_function
from gmdist.stats.bins import BINS_PER_BANDWIDTH, Bins
from gmdist.stats.jackknife import Estimate, debiased, error_of_a_square, replicates
from gmdist.stats.line import energy
from gmdist.stats.moments import Moments
from gmdist.stats.null import fitted_gaussian
from gmdist.stats.scale_mixture import FREQUENCIES, frequency_weights, laplace_sums
from gmdist.summary.declaration import once
from gmdist.summary.mixing import EXCESS_BINS, MIXING_BINS, NOISE, READOUT_BINS, has_constant_mixing, mean_noise
from gmdist.summary.site import Site

# No error bar is smaller than the arithmetic allows: the transforms are binned.
_MMD2_FLOOR = 1e-24


class _Grid(NamedTuple):
    """The frequencies t, and their weights in the MMD's integral."""

    t: np.ndarray
    weights: np.ndarray
    #: A Gaussian's transform there.
    gaussian: np.ndarray
    #: The number of draws in each replicate.
    counts: np.ndarray

    @classmethod
    def stretched(cls, stretch: np.ndarray, counts: np.ndarray) -> "_Grid":
        t = np.outer(stretch, FREQUENCIES)
        return cls(t, frequency_weights(stretch), np.exp(-(t**2) / 2), counts)

    def mean_decay(self, bins: np.ndarray | None, s: np.ndarray) -> np.ndarray:
        """The mean of weight · exp(−s v) over the variances v in these bins, which are in units of their mean."""
        assert bins is not None
        return laplace_sums(bins, s) / np.maximum(self.counts, 1)[:, None]


class _Mixture(NamedTuple):
    transform: np.ndarray
    #: Where V is estimated, a bound over frequencies on the bias that is left in the transform.
    doubt: np.ndarray | None = None


@once
def readout_to_gaussian(at: Site) -> Estimate:
    """At an input. The output is N(0, U) plus the bias, and the mean of exp(−U t²/2) has less noise than its own."""
    grid = _grid(at)
    return _distance(grid, _readout_transform(at) - grid.gaussian, at.moments("readout_variance").mean_is_reliable())


@once
def readout_to_mixture(at: Site) -> Estimate:
    """At an input, with a Gaussian readout."""
    grid, mixture, u = _grid(at), _mixture(at), at.moments("readout_variance")
    if (excess := at.total(EXCESS_BINS)) is None:
        output = _readout_transform(at)
    else:
        # E[U | V] = V, so the term in U − V has mean zero, and it cancels the first order of the noise.
        v = at.moments("mixing_variance")
        s, bias = _scaled(at, v, at.subject.ending.readout.bias_variance)
        in_v = s * v.extent.mean
        plain = grid.mean_decay(at.total(READOUT_BINS), s * u.extent.mean)
        output = (plain + in_v * grid.mean_decay(excess, in_v)) * bias
    return _distance(grid, mixture.transform - output, u.mean_is_reliable(), mixture.doubt)


def output_to_mixture(at: Site, bins: Bins) -> Estimate:
    """At a unit, from the bins of its outputs."""
    grid, mixture, output = _grid(at), _mixture(at), at.moments("output")
    sums = replicates(bins.core_transform(FREQUENCIES / BINS_PER_BANDWIDTH))
    centred = sums / np.maximum(grid.counts, 1)[:, None] * np.exp(-1j * np.outer(output.mean, FREQUENCIES))
    # As in `mmd_to_gaussian`, no error from the outputs themselves is below the noise of Gaussian samples.
    least = math.sqrt(fitted_gaussian(1, 1.0).variance) / at.count
    return _distance(grid, mixture.transform - centred, output.is_reliable(2), mixture.doubt, least)


def mixture_to_gaussian(at: Site) -> Estimate:
    """At an input. Any grid would do, so it takes one on which `mmd2_mixture` needs the mixture too."""
    assert at.first_unit is not None
    site = at.first_unit if at.total(READOUT_BINS) is None else at
    grid, mixture = _grid(site), _mixture(site)
    reliable = at.moments("mixing_variance").mean_is_reliable()
    return _distance(grid, mixture.transform - grid.gaussian, reliable, mixture.doubt)


@once
def _grid(at: Site) -> _Grid:
    """A unit's own transform is known at fixed frequencies, which each replicate's scale stretches."""
    if at is at.input:
        counts = at.moments("readout_variance").counts
        return _Grid.stretched(np.ones_like(counts), counts)
    output = at.moments("output")
    return _Grid.stretched(np.clip(output.std, 0.6, 1.6), output.counts)


def _scaled(at: Site, variances: Moments, bias_variance: float) -> tuple[np.ndarray, np.ndarray | float]:
    """For N(0, variances) plus the output's bias: t²/2 at the true scale, and the bias's transform there."""
    t, readout = _grid(at).t, at.subject.architecture.readout
    assert readout is not None
    total = np.maximum(variances.true_mean + bias_variance, 1e-9 * variances.extent.mean + 1e-300)[:, None]
    bias = characteristic_function(readout.laws.bias_law, t * np.sqrt(bias_variance / total)) if bias_variance else 1.0
    return t**2 / 2 / total, bias


@once
def _readout_transform(at: Site) -> np.ndarray:
    u, readout = at.moments("readout_variance"), at.subject.architecture.readout
    assert readout is not None
    s, bias = _scaled(at, u, readout.bias_variance)
    return _grid(at).mean_decay(at.total(READOUT_BINS), s * u.extent.mean) * bias


@once
def _mixture(at: Site) -> _Mixture:
    grid, v = _grid(at), at.moments("mixing_variance")
    s, bias = _scaled(at, v, at.subject.ending.readout.laws.limit_bias_variance)
    if has_constant_mixing(at.subject.ensemble):
        return _Mixture(np.exp(-s * v.true_mean[:, None]) * bias)
    s = s * v.extent.mean
    transform = grid.mean_decay(at.total(MIXING_BINS), s)
    if (noise := at.total(NOISE)) is None:
        return _Mixture(transform * bias)
    # An error ε in V multiplies exp(−sV) by 1 + s²ε²/2 − s³ε³/6 + …, on average. The second order is taken out.
    correction = grid.mean_decay(noise.bins, s) * s * s / 2
    # What is left is of the next orders. One large unit raises V and its error together, and leaves s³ε³/3.
    mean_square = mean_noise(at.input)[0]
    typical_error = noise.cubes / max(mean_square * at.count, 1e-300)
    share_left = np.minimum(mean_square * s * (2 + s) + 2 * s * typical_error / 3, 1)
    return _Mixture((transform - correction) * bias, (correction * share_left * bias)[0])


def _distance(
    grid: _Grid, gap: np.ndarray, reliable: bool, doubt: np.ndarray | None = None, least_error: float = 0.0
) -> Estimate:
    value, se, _ = debiased(energy(gap, grid.weights), grid.counts)
    if doubt is not None:
        size = math.sqrt(energy(doubt, grid.weights[0]))
        se = math.hypot(se, size * (size + 2 * math.sqrt(max(value, 0))))
    return Estimate(value, max(error_of_a_square(value, max(se, least_error)), _MMD2_FLOOR), reliable)

"""The limit mixture of one network at one input: its spread, and its distances to the output and to a Gaussian.

Frequencies are those of variables scaled to unit variance, and arrays are over (replicate, frequency).
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from gmdist.network import Affine
from gmdist.network.quadrature import bias_rule, characteristic_function
from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.bins import BINS_PER_BANDWIDTH
from gmdist.stats.jackknife import Estimate, debiased, error_of_a_square, plug_in, replicates
from gmdist.stats.line import energy
from gmdist.stats.mixture import GaussianMixture
from gmdist.stats.moments import Moments, least_error_of_a_variance
from gmdist.stats.null import fitted_gaussian
from gmdist.stats.scale_mixture import FREQUENCIES, components, frequency_weights, laplace_sums
from gmdist.theory.tails import RELATIVE_SPREAD_FLOOR

# No error bar is smaller than the arithmetic allows: the transforms are binned.
_MMD2_FLOOR = 1e-24


def has_constant_mixing(ensemble: Ensemble) -> bool:
    """With one hidden layer and a fixed input nothing random precedes V, so any spread in its estimates is noise."""
    return ensemble.architecture.last_hidden_follows_no_chance and ensemble.inputs.rows is not None


def with_bias(readout: Affine, variances: np.ndarray, weights: np.ndarray) -> GaussianMixture:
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


class Mixing:
    def __init__(self, ensemble: Ensemble, moments: dict[str, Moments], sums: dict[str, Any]) -> None:
        assert ensemble.architecture.readout is not None
        self._ending, self._readout = ensemble.architecture.ending, ensemble.architecture.readout
        self._moments, self._sums = moments, sums
        self._counts = moments["output"].counts
        self._n = np.maximum(self._counts, 1)
        self._conditional = "readout_bins" in sums
        self._is_constant = has_constant_mixing(ensemble)
        # The output's own transform is at fixed frequencies, which each replicate's scale stretches.
        stretch = np.ones_like(self._n) if self._conditional else np.clip(moments["output"].std, 0.6, 1.6)
        self._t, self._weights = np.outer(stretch, FREQUENCIES), frequency_weights(stretch)
        self._gaussian = np.exp(-(self._t**2) / 2)

    @property
    def _v(self) -> Moments:
        return self._moments["mixing_variance"]

    def spreads(self) -> dict[str, Estimate]:
        """Given the layers before, Y₁² and Y₂² are independent with mean V, so their covariance is Var V."""
        assert self._ending is not None
        q, last = self._moments["preactivation_variance"], self._ending.last
        y, y_deficit, z_deficit = self._v, self._mean_noise, np.zeros(1)
        if self._ending.has_dependent_units:
            # Orthogonal rows share one norm, which makes their squares anticorrelated.
            y = self._moments["readout_variance"]
            y_deficit = replicates(self._sums["pair_deficit"]) / self._n
        if not (last.is_gaussian or last.laws.weight_law.independent):
            from_weights = (q.true_mean - last.bias_variance) / (q.extent.mean or 1.0)
            z_deficit = 2 * (_relative_variance(q) + from_weights**2) / (max(last.fan_in, last.width) + 2)
        y_spread = _relative_variance(y) - y_deficit
        if self._is_constant and not self._ending.has_dependent_units:
            y_spread = np.zeros_like(y_spread)
        with np.errstate(divide="ignore", invalid="ignore"):
            cv2 = y_spread / (y.true_mean / y.extent.mean) ** 2
        return {
            "cov_y2": self._spread(y_spread, y).times(y.extent.mean, y.extent.mean),
            "cov_z2": self._spread(_relative_variance(q) - z_deficit, q).times(q.extent.mean, q.extent.mean),
            "mixing_cv2": self._spread(cv2, y),
        }

    def _spread(self, values: np.ndarray, of: Moments) -> Estimate:
        value, se, reliable = plug_in(values, self._counts, of.is_reliable(2))
        return Estimate(value, max(se, least_error_of_a_variance(value, self._n[0]), RELATIVE_SPREAD_FLOOR), reliable)

    @property
    def exists(self) -> bool:
        """False when the mixture is a point mass, which has no scale."""
        return bool(self._v.extent.mean or self._readout.laws.limit_bias_variance)

    def distances(self) -> dict[str, Estimate]:
        mixture, doubt = self._mixture_transform()
        output, reliable = self._output_transform()
        # As in `mmd_to_gaussian`, no error from the outputs themselves is below the noise of Gaussian samples.
        least = 0.0 if self._conditional else math.sqrt(fitted_gaussian(1, 1.0).variance) / self._n[0]
        return {
            "mmd2_limit": self._distance(mixture - self._gaussian, self._v.mean_is_reliable(), doubt),
            "mmd2_mixture": self._distance(mixture - output, reliable, doubt, least),
        }

    def conditional_mmd2(self) -> Estimate:
        """With a normal readout the output is N(0, U) plus the bias, so the mean of exp(−U t²/2) has less noise."""
        u = self._moments["readout_variance"]
        s, bias = self._scaled(u, self._readout.bias_variance)
        output = self._mean("readout_bins", s * u.extent.mean) * bias
        return self._distance(output - self._gaussian, u.mean_is_reliable())

    def histogram(self, edges: np.ndarray) -> np.ndarray:
        variances, weights = components(self._sums["mixing_bins"])
        variances = without_noise(variances, weights, math.inf if self._is_constant else float(self._mean_noise[0]))
        mixture = with_bias(self._readout, variances * self._v.extent.mean, weights)
        lower = mixture.cdf(edges[edges < 0] * mixture.std())  # it is symmetric, and the left tail keeps its digits
        return np.r_[np.diff(lower), 1 - 2 * lower[-1], np.diff(lower)[::-1]]

    @cached_property
    def _mean_noise(self) -> np.ndarray:
        """The mean squared error of an estimated V, over the squared mean of V."""
        if "noise_bins" not in self._sums:
            return np.zeros_like(self._n)
        return replicates(self._sums["noise_bins"][..., 0].sum(axis=1)) / self._n

    def _scaled(self, variances: Moments, bias_variance: float) -> tuple[np.ndarray, np.ndarray]:
        """t²/2 at the true scale, and the bias's characteristic function there."""
        total = np.maximum(variances.true_mean + bias_variance, 1e-9 * variances.extent.mean + 1e-300)[:, None]
        bias = (
            characteristic_function(self._readout.laws.bias_law, self._t * np.sqrt(bias_variance / total))
            if bias_variance
            else 1
        )
        return self._t**2 / 2 / total, np.asarray(bias)

    def _mean(self, bins: str, s: np.ndarray) -> np.ndarray:
        return laplace_sums(self._sums[bins], s) / self._n[:, None]

    def _mixture_transform(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The characteristic function; and, where V is estimated, a bound on the bias that is left in it."""
        s, bias = self._scaled(self._v, self._readout.laws.limit_bias_variance)
        if self._is_constant:
            return np.exp(-s * self._v.true_mean[:, None]) * bias, None
        s = s * self._v.extent.mean
        transform = self._mean("mixing_bins", s)
        if "noise_bins" not in self._sums:
            return transform * bias, None
        # An error ε in V multiplies exp(−sV) by 1 + s²ε²/2 − s³ε³/6 + …, on average. The second order is taken out.
        correction = self._mean("noise_bins", s) * s * s / 2
        # What is left is of the next orders. One large unit raises V and its error together, and leaves s³ε³/3.
        error = self._sums["noise_cubes"] / max(self._mean_noise[0] * self._n[0], 1e-300)
        share_left = np.minimum(self._mean_noise[0] * s * (2 + s) + 2 * s * error / 3, 1)
        return (transform - correction) * bias, (correction * share_left * bias)[0]

    def _output_transform(self) -> tuple[np.ndarray, bool]:
        if self._conditional:
            # E[U | V] = V, so the term in U − V has mean zero, and it cancels the first order of the noise.
            u = self._moments["readout_variance"]
            s, bias = self._scaled(self._v, self._readout.bias_variance)
            in_v = s * self._v.extent.mean
            transform = self._mean("readout_bins", s * u.extent.mean) + in_v * self._mean("excess_bins", in_v)
            return transform * bias, u.mean_is_reliable()
        output = self._moments["output"]
        sums = replicates(self._sums["bins"].core_transform(FREQUENCIES / BINS_PER_BANDWIDTH))
        return sums / self._n[:, None] * np.exp(-1j * np.outer(output.mean, FREQUENCIES)), output.is_reliable(2)

    def _distance(
        self, gap: np.ndarray, reliable: bool, doubt: np.ndarray | None = None, least: float = 0.0
    ) -> Estimate:
        value, se, _ = debiased(energy(gap, self._weights), self._counts)
        if doubt is not None:
            size = math.sqrt(energy(doubt, self._weights[0]))
            se = math.hypot(se, size * (size + 2 * math.sqrt(max(value, 0))))
        return Estimate(value, max(error_of_a_square(value, max(se, least)), _MMD2_FLOOR), reliable)


def _relative_variance(moments: Moments) -> np.ndarray:
    return moments.unbiased_variance * (moments.extent.std / (moments.extent.mean or 1.0)) ** 2

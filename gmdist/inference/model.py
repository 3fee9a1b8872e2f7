"""The NNGP given data, in the data's own units. Estimators and sweeps share it, so that they follow one rule."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from gmdist.errors import GmdistError
from gmdist.inference.copies import varying_columns
from gmdist.inference.likelihood import MOST_ROWS, VARIANCES, Prior, most_likely
from gmdist.inference.places import Place
from gmdist.inference.posterior import TILE, Posterior, factor_bytes, require_room
from gmdist.inference.rows import independent_rows

#: Outputs whose noises differ need a factor each. Past this many bytes in all, they are made one at a time, as needed.
_MOST_KEPT_BYTES = 5e8


class Units(NamedTuple):
    """For each column."""

    offset: np.ndarray
    scale: np.ndarray

    def standardise(self, values: np.ndarray) -> np.ndarray:
        is_plain = not self.offset.any() and (self.scale == 1).all()  # then a large array need not be copied
        return values if is_plain else (values - self.offset) / self.scale


def _as_given(values: np.ndarray) -> Units:
    return Units(np.zeros(values.shape[1]), np.ones(values.shape[1]))


def _own_units(values: np.ndarray) -> tuple[Units, Units]:
    """Centred, with one scale for all columns and with one for each."""
    low, extent = values.min(axis=0), np.ptp(values, axis=0)
    # Squares are taken of shares, so that none overflows.
    varies = varying_columns(values)
    shares = (values - low) / np.where(varies, extent, np.inf)
    mean, std = low + extent * shares.mean(axis=0), extent * shares.std(axis=0)
    overall = std.max() * np.sqrt(np.mean((std / std.max()) ** 2)) if varies.any() else 1.0
    return Units(mean, np.full_like(std, overall)), Units(mean, np.where(varies, std, overall))


class Model:
    """y = offset + scale · (f(x) + ε), for targets over (row, output). With nothing to fit, y = f(x) + ε.

    `one_scale` is for outputs that have the same units, such as a classifier's. Otherwise each has its own ε.
    """

    def __init__(
        self,
        prior: Prior,
        x: np.ndarray,
        y: np.ndarray,
        place: Place,
        tile: int = TILE,
        *,
        one_scale: bool = False,
    ) -> None:
        require_room(x, place, tile)
        self.network, self.x_units, self.y_units = prior.network, _as_given(x), _as_given(y)
        self.prior = prior
        #: What the posterior's variances are multiplied by, since the targets' scale may be an estimate.
        self._widening = 1.0
        noise = np.full(y.shape[1], prior.noise or 0.0)
        if prior.n_fitted:
            if len(x) < 2:
                raise GmdistError(
                    "X: nothing can be fitted to 1 sample; give more rows, or weight_variance, bias_variance and noise"
                )
            rows = independent_rows(x, y, drop_copies=prior.noise is None)
            x, y = x[rows], y[rows]
            noise = self._fit(prior, x, y, one_scale or prior.noise is not None, place.threads)
        x, y = self.x_units.standardise(x), self.y_units.standardise(y)
        levels = np.unique(noise).tolist()
        keep = len(levels) == 1 or len(levels) * factor_bytes(len(x), x.shape[1], tile) <= _MOST_KEPT_BYTES
        self._posteriors = [
            Posterior(self.network, x, y[:, noise == level], level, place, tile, keep_factor=keep) for level in levels
        ]
        #: For each output, which of the posteriors is its own.
        self._posterior_of = np.searchsorted(levels, noise)
        used = np.array([each.noise for each in self._posteriors])[self._posterior_of]
        #: For each output: what had to be added to the noise for the kernel to factor, and the noise with it.
        self.jitter = (used - noise) * self.y_units.scale * self.y_units.scale
        self.noise = self.jitter + (noise * self.y_units.scale**2 if prior.noise is None else prior.noise)
        self.log_marginal_likelihood = float(
            sum(each.log_marginal_likelihood for each in self._posteriors) - len(y) * np.log(self.y_units.scale).sum()
        )

    def _fit(self, prior: Prior, x: np.ndarray, y: np.ndarray, one_scale: bool, threads: int) -> np.ndarray:
        """Sets the network and the units, from the first rows, and returns each variance of ε."""
        rows = slice(MOST_ROWS)
        shared_scale, own_scales = _own_units(y)
        units = shared_scale if one_scale else own_scales
        if prior.noise is not None:
            prior = replace(prior, noise=prior.noise / units.scale[0] ** 2)
        # A variance that is given refers to the inputs as they are given.
        choices = list(_own_units(x)) if prior.fitted_variances == VARIANCES else [self.x_units]
        if np.allclose(choices[0].scale / choices[-1].scale, 1, atol=0.1):
            choices = choices[:1]
        if prior.fitted_variances == VARIANCES:
            # Nothing is known of a constant column, not even its units. An infinite scale leaves it out.
            choices = [Units(offset, np.where(varying_columns(x), scale, np.inf)) for offset, scale in choices]
        versions = [each.standardise(x[rows]) for each in choices]
        version, best = most_likely(prior, versions, units.standardise(y[rows]), one_scale=one_scale, threads=threads)
        self.network, self.x_units = best.network, choices[version]
        # A constant output is known as well as a float can hold it.
        least = np.maximum(sys.float_info.epsilon * np.abs(units.offset), 1e-150)
        self.y_units = Units(units.offset, np.where(best.scale > 0, units.scale * best.scale, least))
        # The scale is an estimate, so errors follow Student's t. This gives ±1.96 standard deviations its 95%.
        count = min(len(y), MOST_ROWS)
        freedom = max(count - 1 - prior.n_fitted, 1)
        self._widening = count / freedom * (stdtrit(freedom, 0.975) / ndtri(0.975)) ** 2
        return best.noise

    def mean(self, x: np.ndarray) -> np.ndarray:
        """Over (row, output)."""
        x, means = self.x_units.standardise(x), np.empty((len(x), len(self._posterior_of)))
        for index, posterior in enumerate(self._posteriors):
            means[:, self._posterior_of == index] = posterior.mean(x)
        return np.asarray(self.y_units.offset + self.y_units.scale * means)

    def std(self, x: np.ndarray, *, with_noise: bool) -> np.ndarray:
        """Over (row, output)."""
        x = self.x_units.standardise(x)
        variances = np.column_stack([each.variance(x) for each in self._posteriors])
        if with_noise:
            variances += [each.noise for each in self._posteriors]
        return np.asarray(np.sqrt(self._widening * variances)[:, self._posterior_of] * self.y_units.scale)

    def shared_covariances(self, x: np.ndarray, *, with_noise: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The indices of some outputs, and a covariance. Each one's own is that times the square of its scale."""
        for index, posterior in enumerate(self._posteriors):
            covariance = posterior.covariance(self.x_units.standardise(x))
            if with_noise:
                covariance[np.diag_indices(len(x))] += posterior.noise
            covariance *= self._widening
            yield np.flatnonzero(self._posterior_of == index), covariance

"""What ties the last hidden layer to its own limit, network by network, so that their gap has little noise.

U strays from V by about 1/√width, but their characteristic functions differ on average by only 1/width. Two ways
take out that first order. Where the mean of U given the layers before is known, it is a control variate. Where V is
only estimated, the layer's own units give an unbiased estimate of exp(−sV) that strays together with exp(−sU).
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gmdist.network import Ending
from gmdist.sampling.observables import SHARE_SUMS
from gmdist.summary.declaration import PER_INPUT, Sums
from gmdist.summary.mixing import binned, over_the_mean_of_v
from gmdist.theory.mixing import has_exact_mixing, unit_power

if TYPE_CHECKING:
    from gmdist.summary.site import Part

#: From this size of an orthogonal matrix, the rule of `mean_readout_variance` errs by under 1e-3 of what it corrects.
_LEAST_SPAN = 64
_STRETCHES = np.array([0.6, 0.8, 1.0, 1.2, 1.4])


def _is_orthogonal(ending: Ending) -> bool:
    return not (ending.last.is_gaussian or ending.last.laws.weight_law.independent)


def mean_readout_variance(part: Part) -> np.ndarray | None:
    """The mean of U given the layers before the last hidden one, where it is known. With i.i.d. weights it is V.

    An orthogonal layer's w·h is uniform on a sphere in n dimensions, and times √(χ²ₙ/n) it would be Gaussian. So V is
    this mean, averaged over a variance stretched by χ²ₙ/n. Signed weights with the inverse moments undo that.
    """
    ending, v = part.at.subject.ending, part.values["mixing_variance"]
    if not has_exact_mixing(ending):
        return None
    if not _is_orthogonal(ending) or ending.activation.homogeneous:
        return v
    if (span := max(ending.last.fan_in, ending.last.width)) < _LEAST_SPAN:
        return None
    moments = np.cumprod([1.0, *(span / (span + 2 * k) for k in range(len(_STRETCHES) - 1))])
    weights = np.linalg.solve(np.vander(_STRETCHES, increasing=True).T, moments)
    spread = np.maximum(part.values["preactivation_variance"] - ending.last.bias_variance, 0)
    powers = np.stack([unit_power(ending, spread * each, None) for each in _STRETCHES])
    return np.asarray(v + ending.readout.laws.weight_variance * weights @ (powers - powers[len(powers) // 2]))


def _variance_of_u(part: Part) -> np.ndarray | None:
    """An unbiased estimate of it, given the layers before, in units of the mean of V. U is a mean of i.i.d. terms."""
    ending = part.at.subject.ending
    if _is_orthogonal(ending) or not part.at.has_finite(SHARE_SUMS[0]):
        return None
    u, d = over_the_mean_of_v(part, part.values["readout_variance"]), ending.last.width
    return np.asarray(u * u * (part.values[SHARE_SUMS[0]] - 1 / d) * (d / (d - 1)))


class Excess(NamedTuple):
    """In units of the mean of V."""

    #: The first orders of exp(−sU) − exp(−sV), each less an unbiased estimate of its mean. For `laplace_sums`.
    bins: np.ndarray
    #: Over folds: the sum of that mean less V.
    shift: np.ndarray


def _excess(part: Part) -> Excess | None:
    from gmdist.stats.jackknife import FOLDS
    from gmdist.stats.scale_mixture import polynomial_sums

    if (mean := mean_readout_variance(part)) is None:
        return None
    v = part.values["mixing_variance"]
    shift = np.zeros(FOLDS) if mean is v else np.bincount(part.folds, over_the_mean_of_v(part, mean - v), FOLDS)
    gap = over_the_mean_of_v(part, part.values["readout_variance"] - mean)
    orders = {1: gap} if (variance := _variance_of_u(part)) is None else {1: gap, 2: (gap * gap - variance) / 2}
    return Excess(polynomial_sums(v, part.at.extent("mixing_variance"), part.folds, orders), shift)


class FromUnits(NamedTuple):
    """In bins, in units of the mean of U."""

    #: Unbiased estimates of exp(−sV), for `laplace_sums`.
    bins: np.ndarray
    #: Over all the folds: about how much they leave out.
    doubt: np.ndarray


def _from_units(part: Part) -> FromUnits | None:
    from gmdist.stats.mean_decay import unbiased_decay
    from gmdist.stats.scale_mixture import polynomial_sums

    ending, extent = part.at.subject.ending, part.at.extent("readout_variance")
    if has_exact_mixing(ending) or not extent.mean:
        return None
    shares = tuple(part.values[name] for name in SHARE_SUMS)
    found = unbiased_decay(part.values["readout_variance"] / extent.mean, shares, ending.last.width)
    room = replace(extent, mean=1.0, high=extent.high / extent.mean)  # no rate is above U
    bins, doubt = (polynomial_sums(found.rate, room, part.folds, each) for each in (found.coefficients, found.doubt))
    return FromUnits(bins, doubt.sum(axis=0))


class Departure(NamedTuple):
    """To first order in 1/width, E[exp(itY) | the layers before] is exp(−sV) · (1 − s · shift + s² · spread / 2).

    Both are summed in the bins of V, in units of its mean, over all the folds.
    """

    spread: np.ndarray
    shift: np.ndarray


def _departure(part: Part) -> Departure | None:
    """The spread is the variance of U, plus a third of the fourth cumulant that the readout's weights add."""
    at, ending, values = part.at, part.at.subject.ending, part.values
    readout, has_shares = ending.readout, at.has_finite(SHARE_SUMS[0])
    u, v = (over_the_mean_of_v(part, values[name]) for name in ("readout_variance", "mixing_variance"))
    if (spread := _variance_of_u(part)) is None:
        if not has_exact_mixing(ending):
            return None
        spread = (u - v) ** 2
    if not readout.is_gaussian:
        if not (law := readout.laws.weight_law).independent:
            spread -= u * u * (2 / max(readout.fan_in, readout.width))
        elif has_shares and law.cumulant < math.inf:
            spread += u * u * values[SHARE_SUMS[0]] * (law.cumulant / 3)
        else:
            return None
    spread_bins = binned(part, "mixing_variance", spread).sum(axis=0, keepdims=True)
    if not _is_orthogonal(ending) or ending.activation.homogeneous:
        return Departure(spread_bins, np.zeros_like(spread_bins))
    mean = mean_readout_variance(part)
    shift = (u if mean is None else over_the_mean_of_v(part, mean)) - v
    return Departure(spread_bins, binned(part, "mixing_variance", shift).sum(axis=0, keepdims=True))


_U_AND_V = ("mixing_variance", "readout_variance")
EXCESS = Sums(PER_INPUT, _U_AND_V, _excess)
FROM_UNITS = Sums(PER_INPUT, ("readout_variance", *SHARE_SUMS), _from_units)
DEPARTURE = Sums(PER_INPUT, _U_AND_V, _departure)

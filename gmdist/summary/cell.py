"""From the sums over one network's draws to its named statistics, with theory and marks beside them."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from gmdist.network import Architecture, Ending
from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.bins import BINS_PER_BANDWIDTH
from gmdist.stats.ecdf import KOLMOGOROV_FLOOR, WASSERSTEIN_FLOOR
from gmdist.stats.jackknife import Estimate, error_of_a_square, plug_in
from gmdist.stats.line import gaussian_distance
from gmdist.stats.mmd import standardised_mmd
from gmdist.stats.moments import Extent, Moments, fraction
from gmdist.stats.reduction import Statistic
from gmdist.summary.marks import marked
from gmdist.summary.mixing import Mixing
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Draws
from gmdist.summary.sums import PAPER_BIN_WIDTH, Extents, add_up
from gmdist.summary.variables import HISTOGRAM_EDGES, OF_OUTPUTS, OF_STRUCTURE, RESOLVED_AT

_MISSING = Estimate(math.nan, math.nan, reliable=False)
_SPREADS = ("cov_y2", "cov_z2", "mixing_cv2")
_STANDARDISED = ("mmd2", "mmd2_mixture", "kolmogorov", "wasserstein")


def statistics(ensemble: Ensemble | None, extents: Extents) -> Statistic[Draws, CellResult]:
    """Those of each input alone, given the first pass's result. With no `ensemble`, only the outputs are used."""
    return Statistic(partial(add_up, ensemble, extents), partial(_finish, ensemble, extents))


def _finish(ensemble: Ensemble | None, extents: Extents, sums: list[dict[str, Any]]) -> CellResult:
    n = extents[0]["output"].count
    columns = [_Column(ensemble, *each) for each in zip(extents, sums, strict=True)]
    values = {name: np.array([column.extras[name] for column in columns]) for name in columns[0].extras}
    estimates = {name: np.array([column.estimates[name] for column in columns]) for name in columns[0].estimates}
    values |= marked(ensemble, n, estimates, values)
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for column in columns:
        for name, reason in column.reasons.items():
            reasons[reason][name] = None
    note = "; ".join(f"{', '.join(names) if len(names) < 12 else 'all'}: {why}" for why, names in reasons.items())
    return CellResult(n, values, note)


class _Column:
    """The estimates at one input. Any that does not exist is NaN, with a reason."""

    def __init__(self, ensemble: Ensemble | None, extents: dict[str, Extent], sums: dict[str, Any]) -> None:
        self._sums, self._extent = sums, extents["output"]
        self.moments = {name: Moments(sums[name], extent) for name, extent in extents.items() if name in sums}
        ending = ensemble and ensemble.architecture.ending
        self._names = OF_OUTPUTS + (OF_STRUCTURE if ending else ())
        self.estimates: dict[str, Any] = dict.fromkeys(self._names, _MISSING)
        self.reasons: dict[str, str] = {}
        no_histogram = np.full(len(HISTOGRAM_EDGES) - 1, np.nan)
        self.extras: dict[str, Any] = {
            "p_value": math.nan,
            "mmd2_paper_floor": math.nan,
            "histogram": no_histogram,
            "kolmogorov_floor": KOLMOGOROV_FLOOR / math.sqrt(self._extent.count),
            "wasserstein_floor": WASSERSTEIN_FLOOR / math.sqrt(self._extent.count),
        }
        if ending:
            self.extras["histogram_mixture"] = no_histogram
        if ensemble is not None and ensemble.by_layer:
            self._add_layers(ensemble.architecture)
        if not self._extent.finite:
            self._drop(self._names, "some draws leave float64's range, or are NaN")
            return
        self._add_output()
        if ensemble is not None:
            if ending:
                self._add_mixing(ensemble, ending)
            if "readout_bins" in sums and self._extent.std:
                self.estimates["mmd2"] = Mixing(ensemble, self.moments, sums).conditional_mmd2()
            self._apply_tails(ensemble.architecture)

    def _drop(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.estimates[name] = _MISSING
            self.reasons.setdefault(name, reason)

    def _add_output(self) -> None:
        output, extent, fine = self.moments["output"], self._extent, self._sums["fine"]
        self.estimates |= {
            "variance": output.variance_estimate(),
            "zero_fraction": fraction(fine.zero, extent.count),
        }
        if "paper_bins" in self._sums:
            scale = 1 / PAPER_BIN_WIDTH
            distance = gaussian_distance(self._sums["paper_bins"], 0.0, output.std * extent.unit * scale, scale)
            value, se, reliable = plug_in(distance.biased, output.counts, output.is_reliable(2))
            self.estimates["mmd2_paper"] = Estimate(value, error_of_a_square(value, se), reliable)
            # Gaussian samples give a weighted sum of χ² with at most this mean, which they seldom exceed ninefold.
            self.extras["mmd2_paper_floor"] = (
                RESOLVED_AT**2 * (1 - 1 / math.hypot(1, math.sqrt(2) * extent.std)) / extent.count
            )
        else:
            self._drop(["mmd2_paper"], "too many draws lie too many bandwidths apart to hold in bounded memory")
        if not extent.std:
            self._drop(["excess_kurtosis", *_STANDARDISED], "the output is constant")
            return
        kurtosis, reliable, bins = output.kurtosis_estimate(), output.is_reliable(2), self._sums["bins"]
        test = standardised_mmd(extent, 1.0).finish(bins)
        self.estimates |= {
            "excess_kurtosis": kurtosis,
            "mmd2": Estimate(test.mmd2, test.se, reliable),
            "kolmogorov": fine.kolmogorov(extent, kurtosis.value)._replace(reliable=reliable),
            "wasserstein": fine.wasserstein(extent, kurtosis.value)._replace(reliable=reliable),
        }
        self.extras["p_value"] = test.p_value
        self.extras["histogram"] = bins.histogram(HISTOGRAM_EDGES * BINS_PER_BANDWIDTH) / extent.count

    def _add_mixing(self, ensemble: Ensemble, ending: Ending) -> None:
        if "mixing_bins" not in self._sums:
            self._drop([*_SPREADS, "mmd2_mixture", "mmd2_limit"], "the mixing variance is infinite")
            return
        mixing = Mixing(ensemble, self.moments, self._sums)
        self.estimates |= mixing.spreads()
        for name, source in (("cov_y2", "mixing_variance"), ("cov_z2", "preactivation_variance")):
            value, se, _ = self.estimates[name]
            if self.moments[source].extent.mean and not sys.float_info.min < abs(value) + se < math.inf:
                self._drop([name], "it lies outside float64's range")
        if not self.moments["mixing_variance"].extent.mean:
            self._drop(["mixing_cv2"], "the mixing variance is always zero")
        if ending.has_dependent_units and ending.last.width < 2:
            self._drop(_SPREADS, "with orthogonal weights it needs two units in the last hidden layer")
        if not mixing.exists or not self._extent.std:
            self._drop(["mmd2_mixture", "mmd2_limit"], "the output or the limit mixture is constant")
            return
        self.estimates |= mixing.distances()
        self.extras["histogram_mixture"] = mixing.histogram(HISTOGRAM_EDGES)

    def _apply_tails(self, architecture: Architecture) -> None:
        """A statistic needs moments up to some order to exist, and up to twice that for its error bar."""
        *_, before_last, _, _, output = [math.inf] * 3 + architecture.tail_indices
        growth = architecture.ending.activation.growth if architecture.ending else 0
        mixing = before_last / growth if growth else math.inf
        room = dict.fromkeys(["variance", "mmd2_paper", *_STANDARDISED], output / 2) | {
            "excess_kurtosis": output / 4,
            "cov_z2": before_last / 4,
            "cov_y2": mixing / 4,
            "mixing_cv2": mixing / 4,
            "mmd2_limit": mixing / 2,
        }
        for name, ratio in ((name, ratio) for name, ratio in room.items() if name in self.estimates):
            self.estimates[name] = _within_tails(self.estimates[name], ratio)
            if ratio <= 1:
                self.reasons[name] = "a moment that it needs is infinite under this law"

    def _add_layers(self, architecture: Architecture) -> None:
        rows = []
        for layer, step in enumerate(architecture.hidden):
            z, index = self.moments.get(f"layer {layer}"), architecture.tail_indices[step]
            rows.append(
                [_MISSING] * 3
                if z is None
                else [
                    _within_tails(z.variance_estimate(), index / 2),
                    _within_tails(z.kurtosis_estimate(), index / 4),
                    fraction(self._sums["dead"][layer], z.extent.count),
                ]
            )
        names = ("layer_variance", "layer_excess_kurtosis", "layer_dead_fraction")
        self.estimates |= dict(zip(names, zip(*rows, strict=True), strict=True))


def _within_tails(estimate: Estimate, ratio: float) -> Estimate:
    return _MISSING if ratio <= 1 else estimate._replace(reliable=estimate.reliable and ratio > 2)

"""The two passes over a network's draws: extents first, then sums in the units that those give."""

import math
from typing import Any

import numpy as np

from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.bins import Bins
from gmdist.stats.ecdf import FineHistogram
from gmdist.stats.jackknife import blocks_of
from gmdist.stats.mmd import standardised_mmd, unscaled_bin_width
from gmdist.stats.moments import Extent, power_sums
from gmdist.stats.reduction import Statistic
from gmdist.stats.scale_mixture import scale_sums
from gmdist.summary.sections import Draws

#: For each input, the extent of each column.
Extents = list[dict[str, Extent]]

PAPER_BIN_WIDTH = unscaled_bin_width(1.0)
# The paper's statistic keeps a bin for every eighth of a unit that is hit, so both limits bound its memory.
_PAPER_MAX_STD, _PAPER_MAX_SPREAD_SAMPLES = 250, 2_000_000


def _columns(draws: Draws, index: int) -> dict[str, np.ndarray]:
    columns = {name: array[:, index] for name, array in draws.items()}
    if (layers := columns.pop("preactivation", None)) is not None:
        columns |= {f"layer {layer}": values for layer, values in enumerate(layers.T)}
    return {name: np.require(values, np.float64, ["C", "W"]) for name, values in columns.items()}


def _extents(draws: Draws, start: int) -> Extents:
    inputs = range(draws["output"].shape[1])
    return [{name: Extent.of(values) for name, values in _columns(draws, index).items()} for index in inputs]


EXTENTS: Statistic[Draws, Extents] = Statistic(_extents, lambda total: total)


def add_up(ensemble: Ensemble | None, extents: Extents, draws: Draws, start: int) -> list[dict[str, Any]]:
    return [_one_input(ensemble, each, _columns(draws, index), start) for index, each in enumerate(extents)]


def _one_input(ensemble: Ensemble | None, extents: dict[str, Extent], columns: Draws, start: int) -> dict[str, Any]:
    output, extent = columns["output"], extents["output"]
    if not extent.finite:
        return {}
    blocks = blocks_of(start, len(output))
    sums: dict[str, Any] = {
        name: power_sums(values, extents[name], blocks) for name, values in columns.items() if extents[name].finite
    }
    sums["fine"] = FineHistogram.of(output, extent)
    if extent.std:
        sums["bins"] = standardised_mmd(extent, 1.0).add_up(output, start)
    if extent.std < _PAPER_MAX_STD or extent.count <= _PAPER_MAX_SPREAD_SAMPLES:
        sums["paper_bins"] = Bins.of(output, 0.0, PAPER_BIN_WIDTH, blocks, extent)
    if ensemble is None:
        return sums
    if ensemble.by_layer:
        layers = range(len(ensemble.architecture.hidden))
        sums["dead"] = np.array([_dead(ensemble, layer, columns[f"layer {layer}"]) for layer in layers])
    if ensemble.architecture.has_gaussian_readout and extents["readout_variance"].finite:
        sums["readout_bins"] = scale_sums(columns["readout_variance"], extents["readout_variance"], blocks)
    if ensemble.architecture.ending is None:
        return sums
    mixing, mixing_extent = columns["mixing_variance"], extents["mixing_variance"]
    unit = mixing_extent.mean or math.inf
    if mixing_extent.finite:
        sums["mixing_bins"] = scale_sums(mixing, mixing_extent, blocks)
        if "mixing_variance_se" in columns:
            noise = (columns["mixing_variance_se"] / unit) ** 2
            sums["noise_bins"] = scale_sums(mixing, mixing_extent, blocks, noise)
            sums["noise_cubes"] = noise @ np.sqrt(noise)
        if "readout_bins" in sums:
            excess = (columns["readout_variance"] - mixing) / unit
            sums["excess_bins"] = scale_sums(mixing, mixing_extent, blocks, excess)
    if "readout_pair" in columns:
        squares = (columns["readout_variance"] / (extents["readout_variance"].mean or math.inf)) ** 2
        sums["pair_deficit"] = np.bincount(blocks, squares * (1 - columns["readout_pair"]), len(sums["output"]))
    return sums


def _dead(ensemble: Ensemble, layer: int, z: np.ndarray) -> float:
    activation = ensemble.architecture.activation_after(ensemble.architecture.hidden[layer])
    return math.nan if activation is None else int(np.count_nonzero(activation.is_zero(z)))

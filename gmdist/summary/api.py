"""Statistics of draws in memory."""

import json
from collections.abc import Iterator

import numpy as np
import xarray as xr

from gmdist.errors import GmdistError
from gmdist.network import Network
from gmdist.network.inputs import REDRAWN, as_inputs
from gmdist.sampling.ensemble import MIN_SAMPLES, Ensemble
from gmdist.stats.mixture import GaussianMixture
from gmdist.stats.reduction import PIECE
from gmdist.summary.cell import reduce_cell
from gmdist.summary.mixing import with_bias, without_noise
from gmdist.summary.sums import Draws
from gmdist.summary.variables import assemble

_COMPONENTS_PER_E_FOLD = 64


def _unpack(draws: xr.Dataset) -> tuple[Ensemble, xr.Dataset]:
    if not isinstance(draws, xr.Dataset) or "network" not in draws.attrs or "sample" not in draws.dims:
        raise GmdistError("draws: must be a Dataset from gmdist.sample; for other samples, use gmdist.mmd_to_gaussian")
    if "input" not in draws.dims:
        draws = draws.expand_dims("input")
    inputs = as_inputs(np.atleast_2d(draws["x"].values) if "x" in draws.coords else REDRAWN)
    ensemble = Ensemble(Network(**json.loads(draws.attrs["network"])), inputs, 0, "preactivation" in draws)
    if missing := [name for name in ensemble.variables if name not in draws]:
        raise GmdistError(f"draws: lacks {', '.join(missing)}; keep every variable that gmdist.sample returns")
    if draws.sizes["sample"] < MIN_SAMPLES:
        raise GmdistError(f"draws: has {draws.sizes['sample']} samples; statistics need at least {MIN_SAMPLES}")
    return ensemble, draws[list(ensemble.variables)].transpose("sample", "input", ...)


def summarize(draws: xr.Dataset) -> xr.Dataset:
    """The statistics of draws from `gmdist.sample`, each with its standard error. `note` explains any NaN."""
    ensemble, draws = _unpack(draws)

    def chunks() -> Iterator[tuple[Draws, int]]:
        for start in range(0, draws.sizes["sample"], PIECE):
            yield (
                {name: draws[name].variable[start : start + PIECE].values for name in ensemble.variables},
                start,
            )

    stats = assemble([reduce_cell(ensemble, chunks)], {}, ensemble.inputs.count)
    if "input" in stats.dims:
        stats = stats.assign_coords({dim: stats[dim].copy(data=draws["input"].values) for dim in ("input", "input2")})
    return stats.assign_attrs(draws.attrs)


def limit_mixture(draws: xr.Dataset) -> GaussianMixture:
    """The law that the output tends to as the last hidden layer alone grows, at the output's true scale."""
    ensemble, draws = _unpack(draws)
    if ensemble.inputs.count > 1:
        raise GmdistError("draws: has several inputs; choose one with draws.isel(input=0)")
    v = draws["mixing_variance"].values[:, 0]
    if not np.isfinite(v).all():
        raise GmdistError("draws: the mixing variance is infinite under this law, so there is no limit mixture")
    with np.errstate(divide="ignore"):
        _, component, counts = np.unique(np.rint(np.log(v) * _COMPONENTS_PER_E_FOLD), False, True, True)
    unit, weights = v.mean() or 1.0, counts / len(v)
    noise = np.mean((draws["mixing_variance_se"].values / unit) ** 2) if "mixing_variance_se" in draws else 0.0
    variances = without_noise(np.bincount(component, v / unit) / counts, weights, float(noise))
    return with_bias(ensemble.network, variances * unit, weights)

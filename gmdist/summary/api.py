"""Statistics of draws in memory."""

import json
from collections.abc import Iterator
from importlib import import_module

import numpy as np
import xarray as xr

from gmdist.errors import GmdistError, finite_number
from gmdist.network import Network
from gmdist.network.inputs import REDRAWN, as_inputs
from gmdist.sampling.ensemble import MIN_SAMPLES, Ensemble
from gmdist.stats.mixture import GaussianMixture
from gmdist.stats.reduction import GROUP, PIECE
from gmdist.summary.cell import statistics
from gmdist.summary.mixing import with_bias, without_noise
from gmdist.summary.sums import EXTENTS, Draws
from gmdist.summary.units import check_columns, unit_extents, unit_statistics
from gmdist.summary.variables import JointSettings, assemble

_COMPONENTS_PER_E_FOLD = 64


def _unpack(draws: xr.Dataset) -> tuple[Ensemble | None, xr.Dataset]:
    """The ensemble, if the draws are of a Network, and its variables over (sample, input, ...)."""
    if not isinstance(draws, xr.Dataset) or "output" not in draws or "sample" not in draws.dims:
        raise GmdistError(
            "draws: must be a Dataset with an `output` over `sample`; for an array, use gmdist.mmd_to_gaussian"
        )
    if extra := set(draws["output"].dims) - {"sample", "input", "unit"}:
        raise GmdistError(f"draws: has dimensions {', '.join(map(str, extra))}; choose one cell with draws.sel(...)")
    if "n_samples" in draws:  # a cell of a store
        draws = draws.isel(sample=slice(int(draws["n_samples"].values)))
    if draws.sizes["sample"] < MIN_SAMPLES:
        raise GmdistError(f"draws: has {draws.sizes['sample']} samples; statistics need at least {MIN_SAMPLES}")
    ensemble, draws = None, draws if "input" in draws.dims else draws.expand_dims("input")
    if "network" in draws.attrs:
        fields = json.loads(draws.attrs["network"])
        if ":" in fields["activation"] and not import_module("gmdist.network.own").is_loaded(fields["activation"]):
            # A file's attributes never choose what is imported.
            raise GmdistError(f"draws: they use the activation {fields['activation']}; build its Network first")
        inputs = as_inputs(np.atleast_2d(draws["x"].values) if "x" in draws.coords else REDRAWN)
        ensemble = Ensemble(Network(**fields), inputs, 0, "preactivation" in draws)
    names = ensemble.variables if ensemble else ("output",)
    if missing := [name for name in names if name not in draws]:
        raise GmdistError(f"draws: lacks {', '.join(missing)}; keep every variable that gmdist.sample returns")
    return ensemble, draws[list(names)].transpose("sample", "input", ...)


def summarize(draws: xr.Dataset, *, joint_bandwidth: float | None = None, joint_noise: float = 0.0) -> xr.Dataset:
    """The statistics of draws, each with its standard error. `note` explains any NaN.

    For draws that are not from `gmdist.sample`, those that need the network's structure are left out.
    """
    ensemble, draws = _unpack(draws)
    joint = JointSettings(
        joint_bandwidth if joint_bandwidth is None else finite_number("joint_bandwidth", joint_bandwidth),
        finite_number("joint_noise", joint_noise, allow_zero=True),
    )
    step = max(PIECE // (draws["output"].size // draws.sizes["sample"]) // GROUP, 1) * GROUP

    def chunks() -> Iterator[tuple[Draws, int]]:
        for start in range(0, draws.sizes["sample"], step):
            yield {str(name): draws[name].variable[start : start + step].values for name in draws.data_vars}, start

    if ensemble is None:
        units = check_columns(draws["output"].shape[1:])
        result = unit_statistics(unit_extents(units).over(chunks())).over(chunks())
    else:
        result = statistics(ensemble, EXTENTS.over(chunks()), joint).over(chunks())
    stats = assemble([result], {}, units=ensemble is None)
    if "input" in stats.dims:
        stats = stats.assign_coords({dim: stats[dim].copy(data=draws["input"].values) for dim in ("input", "input2")})
    stats.attrs = draws.attrs
    return stats


def limit_mixture(draws: xr.Dataset) -> GaussianMixture:
    """The law that the output tends to as the last hidden layer alone grows, at the output's true scale."""
    ensemble, draws = _unpack(draws)
    if ensemble is None:
        raise GmdistError("draws: the limit mixture needs the network's structure; draw them with gmdist.sample")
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

"""Statistics of draws in memory."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import xarray as xr

from gmdist.errors import GmdistError, finite_number
from gmdist.sampling.draw import separation_note
from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.mixture import GaussianMixture
from gmdist.summary.draws import stored_joint_settings, unpack
from gmdist.summary.mixing import has_constant_mixing, with_bias, without_noise
from gmdist.summary.passes import check_columns, module_extents, module_statistics, network_extents, network_statistics
from gmdist.summary.sections import Draws, most_samples
from gmdist.summary.variables import JointSettings, assemble

_COMPONENTS_PER_E_FOLD = 64


def summarize(
    draws: xr.Dataset, *, joint_bandwidth: float | None = None, joint_noise: float | None = None
) -> xr.Dataset:
    """The statistics of draws, each with its standard error. `note` explains any NaN.

    For draws that are not a Network's, from `gmdist.sample` or from one cell of a store, those
    that need the network's structure are left out.
    """
    ensemble, draws, why_unknown = unpack(draws)
    stored = stored_joint_settings(draws)
    joint_bandwidth = stored.get("bandwidth") if joint_bandwidth is None else joint_bandwidth
    joint_noise = stored.get("noise", 0.0) if joint_noise is None else joint_noise
    joint = JointSettings(
        joint_bandwidth if joint_bandwidth is None else finite_number("joint_bandwidth", joint_bandwidth),
        finite_number("joint_noise", joint_noise, allow_zero=True),
    )
    count, shapes = draws.sizes["sample"], {str(name): array.shape[1:] for name, array in draws.items()}

    def read(names: Sequence[str], samples: range) -> Iterator[Draws]:
        """In steps, since the draws may be lazy."""
        step = most_samples(sum(draws[name].size // count for name in names))
        for start in samples[::step]:
            yield {name: draws[name].variable[start : min(start + step, samples.stop)].values for name in names}

    check_columns(shapes["output"])
    if ensemble is None:
        second = module_statistics(shapes["output"], module_extents(shapes["output"]).over(read, shapes, count))
    else:
        extents = network_extents(ensemble, shapes["output"]).over(read, shapes, count)
        note = partial(_separation_note, ensemble, draws)
        second = network_statistics(ensemble, extents, joint, note, shapes["output"])
    result = second.over(read, shapes, count)
    if why_unknown:
        result.note = "; ".join(filter(None, [result.note, f"the mixture and theory: {why_unknown}"]))
    stats = assemble([result], {}, units=ensemble is None)
    if "input" in stats.dims:
        stats = stats.assign_coords({dim: stats[dim].copy(data=draws["input"].values) for dim in ("input", "input2")})
    stats.attrs = draws.attrs
    return stats


def _separation_note(ensemble: Ensemble, draws: xr.Dataset) -> str:
    """`gmdist.sample` has already looked; for a cell of a store, some networks are drawn again."""
    return str(draws.attrs.get("note", "")) if "network" in draws.attrs else separation_note(ensemble)


def limit_mixture(draws: xr.Dataset) -> GaussianMixture:
    """The law that the output tends to as the last hidden layer alone grows, at the output's true scale."""
    ensemble, draws, why_unknown = unpack(draws)
    if ensemble is None:
        fix = why_unknown or "draw them with gmdist.sample"
        raise GmdistError(f"draws: the limit mixture needs the network's structure; {fix}")
    if (ending := ensemble.architecture.ending) is None:
        raise GmdistError("draws: the limit mixture needs a network that ends in dense, activation, dense")
    if ensemble.inputs.count > 1:
        raise GmdistError("draws: has several inputs; choose one with draws.isel(input=0)")
    v = draws["mixing_variance"].values[:, 0]
    if not np.isfinite(v).all():
        raise GmdistError("draws: the mixing variance is infinite under this law, so there is no limit mixture")
    with np.errstate(divide="ignore"):
        _, component, counts = np.unique(np.rint(np.log(v) * _COMPONENTS_PER_E_FOLD), False, True, True)
    unit, weights = v.mean() or 1.0, counts / len(v)
    noise = np.mean((draws["mixing_variance_se"].values / unit) ** 2) if "mixing_variance_se" in draws else 0.0
    noise = np.inf if has_constant_mixing(ensemble) else noise
    variances = without_noise(np.bincount(component, v / unit) / counts, weights, float(noise))
    return with_bias(ending.readout, variances * unit, weights)

"""The names and meanings of the statistics, and how the results of cells become one Dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

    from gmdist.summary.result import CellResult

ESTIMATES = {
    "variance": "variance of the output",
    "excess_kurtosis": "excess kurtosis of the output",
    "zero_fraction": "fraction of outputs that are exactly zero",
    "mmd2": "MMD² of the output to a Gaussian",
    "mmd2_paper": "the paper's MMD², unscaled and biased",
    "mmd2_mixture": "MMD² of the output to the limit mixture",
    "mmd2_limit": "MMD² of the limit mixture to a Gaussian",
    "kolmogorov": "Kolmogorov distance of the output to a Gaussian",
    "wasserstein": "Wasserstein-1 distance of the output to a Gaussian",
    "cov_y2": "Cov(Y₁², Y₂²)",
    "cov_z2": "Cov(z₁², z₂²) in the last hidden layer",
    "mixing_cv2": "Cov(Y₁², Y₂²) / E[Y²]²",
    "mmd2_joint": "MMD² of the outputs at all inputs to the NNGP",
    "layer_variance": "variance of a pre-activation",
    "layer_excess_kurtosis": "excess kurtosis of a pre-activation",
    "layer_dead_fraction": "fraction of units whose activation is exactly zero",
}
OF_OUTPUTS = ("variance", "excess_kurtosis", "zero_fraction", "mmd2", "mmd2_paper", "kolmogorov", "wasserstein")
OF_STRUCTURE = ("mmd2_mixture", "mmd2_limit", "cov_y2", "cov_z2", "mixing_cv2")
_OTHERS = {
    "mmd2_joint_bandwidth": "bandwidth of mmd2_joint",
    "p_value": "p-value of the Epps-Pulley test that the output is Gaussian",
    "covariance": "covariance of the outputs at two inputs",
    "histogram": "fraction of standardised outputs in each bin",
    "histogram_mixture": "probability of each bin under the standardised limit mixture",
    "n_samples": "number of samples that the statistics use",
    "note": "why any statistic of this cell is NaN",
}
_COMPANIONS = {
    "se": "standard error of",
    "exact": "exact value of",
    "first_order": "prediction, to first order in 1/width, of",
    "floor": "level that Gaussian samples exceed at most 0.3% of the time, of",
    "resolved": "whether clear of the noise:",
    "reliable": "whether the error bar can be trusted:",
    "samples_needed": "about how many networks would resolve",
}
ALL_NAMES = {f"{name}{end}" for name in ESTIMATES | _OTHERS for end in ("", *(f"_{s}" for s in _COMPANIONS))}
#: An estimate is resolved when it lies this many standard errors from zero.
RESOLVED_AT = 3.0

# In eighths of a standard deviation, halfway between the MMD's own bins: even to 4σ, then ever wider.
_UPPER = np.r_[np.arange(32), np.unique(np.rint(np.geomspace(33, 511, 20)))] + 0.5
HISTOGRAM_EDGES = np.r_[-math.inf, -_UPPER[::-1], _UPPER, math.inf] / 8


@dataclass(frozen=True)
class JointSettings:
    """For `mmd2_joint`: the bandwidth, by default √trace K, and the variance of noise added to both sides."""

    bandwidth: float | None = None
    noise: float = 0.0


def result_bytes(inputs: int, layers: int = 0) -> int:
    """Roughly what the statistics of one cell take."""
    return 8 * inputs * (100 + 2 * len(HISTOGRAM_EDGES) + 2 * inputs + 18 * layers)


def long_name(name: str) -> str:
    known = ESTIMATES | _OTHERS
    if name in known:
        return known[name]
    return next(
        f"{text} {known[name.removesuffix('_' + suffix)]}"
        for suffix, text in _COMPANIONS.items()
        if name.removesuffix("_" + suffix) in known
    )


def has_units(name: str) -> bool:
    return not name.startswith(("mmd2_joint", "layer_", "mmd2_limit", "cov_", "mixing_", "histogram_mixture"))


def _own_dims(name: str) -> tuple[str, ...]:
    if name.startswith("mmd2_joint"):
        return ()
    last = [
        dim
        for prefix, dim in (("layer_", "layer"), ("histogram", "bin"), ("covariance", "input2"))
        if name.startswith(prefix)
    ]
    return ("input", *["unit"] * has_units(name), *last)


def assemble(results: Sequence[CellResult], grid: Mapping[str, Any], *, units: bool = False) -> xr.Dataset:
    """The statistics of networks. A single input, or a single unit, is no dimension."""
    import xarray as xr

    data = gather(results, grid, lambda name: (_own_dims(name), long_name(name)))
    for name, (dims, values, attributes) in data.items():
        single = tuple(axis for axis, dim in enumerate(dims) if dim in ("input", "unit") and values.shape[axis] == 1)
        data[name] = (
            tuple(dim for axis, dim in enumerate(dims) if axis not in single),
            values.squeeze(single),
            attributes,
        )
    sizes = {dim: size for dims, values, _ in data.values() for dim, size in zip(dims, values.shape, strict=True)}
    return xr.Dataset(data, {**grid, **_coordinates(sizes)})


def gather(
    results: Sequence[CellResult], grid: Mapping[str, Any], describe: Callable[[str], tuple[tuple[str, ...], str]]
) -> dict[str, tuple[tuple[str, ...], np.ndarray, dict[str, str]]]:
    """A Dataset's variables, from results in C order over the grid. Gaps are NaN, or False."""
    shape = tuple(len(values) for values in grid.values())
    examples: dict[str, np.ndarray] = {}
    for result in results:  # the largest of each, since depths may differ
        for name, value in result.values.items():
            if name not in examples or value.size > examples[name].size:
                examples[name] = value
    data: dict[str, Any] = {}
    for name, example in sorted(examples.items()):
        array = np.full((len(results), *example.shape), False if example.dtype == bool else np.nan)
        for row, result in enumerate(results):
            if (own := result.values.get(name)) is not None:
                region: Any = (row, *map(slice, own.shape))
                array[region] = own
        dims, text = describe(name)
        data[name] = ((*grid, *dims), array.reshape((*shape, *example.shape)), {"long_name": text})
    for name, dtype in (("n_samples", np.int64), ("note", object)):
        array = np.array([getattr(result, name) for result in results], dtype).reshape(shape)
        data[name] = (tuple(grid), array, {"long_name": long_name(name)})
    return data


def _coordinates(sizes: dict[str, int]) -> dict[str, Any]:
    low, high = HISTOGRAM_EDGES[:-1], HISTOGRAM_EDGES[1:]
    coords = {
        "input": ("input", np.arange(sizes.get("input", 0)), "row of the inputs"),
        "input2": ("input2", np.arange(sizes.get("input2", 0)), "row of the inputs"),
        "unit": ("unit", np.arange(sizes.get("unit", 0)), "output unit"),
        "layer": ("layer", np.arange(sizes.get("layer", 0)) + 1, "hidden layer"),
        "bin": ("bin", (low + high) / 2, "centre of the bin, in standard deviations"),
        "bin_width": ("bin", high - low, "width of the bin, in standard deviations"),
    }
    return {name: (dim, values, {"long_name": text}) for name, (dim, values, text) in coords.items() if dim in sizes}

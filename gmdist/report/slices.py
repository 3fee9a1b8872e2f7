"""Which curves and cells of a grid of any shape are shown."""

import itertools
import math

import numpy as np
import xarray as xr

from gmdist.io.attributes import table_in
from gmdist.report.table import label
from gmdist.stats.companions import COMPANIONS

_MOST_CURVES = 8
_DIAGONAL_STEPS = 4


def grid_axes(stats: xr.Dataset) -> list[str]:
    """The axes with several values: the last hidden layer's width first, then other numbers, then names."""
    network = table_in(stats.attrs, "spec").get("network", {})
    widths = network.get("widths", network.get("width"))
    last = widths[-1] if isinstance(widths, list) else widths
    axes = [str(dim) for dim in stats["n_samples"].dims if stats.sizes[dim] > 1]
    return sorted(axes, key=lambda axis: (not is_numeric(stats, axis), axis != last))


def with_values(stats: xr.Dataset, *names: str) -> list[str]:
    """Those of these statistics that some cell has."""
    return [name for name in names if name in stats and stats[name].notnull().any()]


def is_numeric(stats: xr.Dataset | xr.DataArray, axis: str) -> bool:
    return stats[axis].dtype.kind in "iuf"


def spread(size: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()))


def curves(stats: xr.Dataset, along: str | None) -> list[tuple[str, xr.Dataset]]:
    """Labelled slices along one axis: all if they are few, else the other numeric axes grow together."""
    others = [axis for axis in sorted(grid_axes(stats), key=stats["n_samples"].dims.index) if axis != along]
    picks: list[dict[str, int]] = [{}]
    if math.prod(stats.sizes[axis] for axis in others) <= _MOST_CURVES:
        crossed = others
    else:
        crossed = [axis for axis in others if not is_numeric(stats, axis)]
        steps = max(1, min(_DIAGONAL_STEPS, _MOST_CURVES // math.prod(stats.sizes[axis] for axis in crossed)))
        picks = [
            {axis: round(share * (stats.sizes[axis] - 1)) for axis in others if axis not in crossed}
            for share in np.linspace(1, 0, steps)[::-1]
        ]
    combinations = itertools.product(*(range(stats.sizes[axis]) for axis in crossed))
    indices = [
        dict(zip(crossed, each, strict=True)) | pick
        for each in itertools.islice(combinations, _MOST_CURVES)
        for pick in picks
    ]
    unique = [index for i, index in enumerate(indices) if index not in indices[:i]]
    return [(name_of(stats, index), stats.isel(index)) for index in unique[:_MOST_CURVES]]


def name_of(stats: xr.Dataset, index: dict[str, int]) -> str:
    return ", ".join(f"{axis} = {label(stats[axis].values[i])}" for axis, i in index.items())


def only(stats: xr.Dataset, *names: str) -> xr.Dataset:
    """These statistics with their companions, so that a figure carries little data to a worker."""
    variables = (name + suffix for name in names for suffix in ("", *COMPANIONS))
    return stats[["n_samples", *(each for each in variables if each in stats)]]

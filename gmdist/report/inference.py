"""The figures of an inference sweep."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from gmdist.inference.tuning import tuned_axes
from gmdist.io.attributes import table_in
from gmdist.report.drawing import COLOURS, Plot, finish_x, legend, legend_below, log_scale, x_values
from gmdist.report.prior import Curves, heat_map
from gmdist.report.slices import curves, grid_axes, name_of
from gmdist.stats.companions import SE

_VARIANCES = ["weight_variance", "bias_variance"]


def chosen_axes(network_table: Mapping[str, Any], axes: Iterable[str]) -> list[str]:
    """Those that validation chooses among: the network's depth and variances, and the noise."""
    of_network = tuned_axes(network_table, axes := list(axes))
    return [axis for axis in axes if axis in of_network or axis == "noise"]


def inference_plots(stats: xr.Dataset) -> Iterator[Plot]:
    score = "accuracy" if "test_accuracy" in stats else "error"
    network = table_in(stats.attrs, "spec").get("network", {})
    tuned = chosen_axes(network, grid_axes(stats))
    width = network.get("width", "width")
    numbers = stats.drop_vars(["note", "selected"])
    chosen = numbers.where(stats["selected"]).mean(tuned) if tuned else numbers
    chosen = chosen.assign_attrs(stats.attrs)
    axis = next(iter(grid_axes(chosen) or grid_axes(stats)), None)
    if axis is not None:
        lines = curves(chosen if axis in chosen.dims else numbers, axis)
        caption = f"Test {score} against {axis}"
        if tuned and axis in chosen.dims:
            caption += f", at the {', '.join(tuned)} that validation chose"
        if stats[axis].values[-1] == np.inf:
            caption += ". Dashed lines are at infinite width"
        yield Plot(
            f"{score}-{axis}",
            f"{caption}. Bars and bands are one standard error, over test rows and repeats.",
            partial(_scores, lines, axis, f"test_{score}"),
            legend_lines=len(lines),
        )
    if set(_VARIANCES) <= set(tuned):
        rest = {axis: -1 for axis in grid_axes(stats) if axis not in _VARIANCES}
        yield Plot(
            "variances",
            f"Validation {score} over the two variances{' at ' * bool(rest)}{name_of(stats, rest)}.",
            partial(_variances, stats[f"validation_{score}"].isel(rest)),
        )
    if "noise" in tuned and axis != "noise":
        largest = {each: -1 for each in ("train_size", width) if each in stats.dims}
        lines = curves(numbers.isel(largest), "noise")
        yield Plot(
            "noise",
            f"Validation {score} against the noise{' at ' * bool(largest)}{name_of(stats, largest)}.",
            partial(_scores, lines, "noise", f"validation_{score}"),
            legend_lines=len(lines),
        )
    if "predicted_variance" in stats:
        cells = curves(chosen.isel({width: -1}) if width in chosen.dims else chosen, None)
        caption = (
            "The squared error at infinite width against its predicted variance, for each tenth of the test points."
        )
        yield Plot("calibration", caption, partial(_calibration, cells))


def _scores(lines: Curves, axis: str, name: str, panels: np.ndarray) -> None:
    ax = panels[0, 0]
    for (text, curve), colour in zip(lines, COLOURS, strict=False):
        if curve[axis].values[-1] == np.inf:
            limit, curve = curve.isel({axis: -1}), curve.isel({axis: slice(-1)})
            value, se = float(limit[name]), float(np.nan_to_num(limit[name + SE]))
            ax.axhline(value, color=colour, linestyle="--")
            ax.axhspan(value - se, value + se, color=colour, alpha=0.12, linewidth=0)
        x = x_values(ax, curve[axis])
        ax.errorbar(
            x, curve[name].values, np.nan_to_num(curve[name + SE].values), fmt="o:", color=colour, label=text or None
        )
    finish_x(ax, curve[axis])
    ax.set(ylabel=name.replace("_", " "))
    legend_below(ax)


def _variances(values: xr.DataArray, panels: np.ndarray) -> None:
    heat_map(panels[0, 0], values, _VARIANCES[0], _VARIANCES[1], str(values.name).replace("_", " "), log=False)


def _calibration(cells: Curves, panels: np.ndarray) -> None:
    ax = panels[0, 0]
    for (text, cell), colour in zip(cells, COLOURS, strict=False):
        ax.plot(cell["predicted_variance"].values, cell["binned_error"].values, "o:", color=colour, label=text or None)
    ax.set(xlabel="predicted variance", ylabel="mean squared error")
    log_scale(ax, "x")
    log_scale(ax, "y")
    legend(ax, loc="best")

"""The figures of a phase diagram: maps over the weights' and the biases' variance, with the edge of chaos."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from gmdist.io.attributes import table_in
from gmdist.report.drawing import Plot, tick_label
from gmdist.report.slices import name_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize

_MOST_PANELS, _MOST_COLUMNS = 12, 3
#: Of the points that have no colour on the scale.
_UNBOUNDED, _UNKNOWN = "0.85", "white"
#: Longer depth scales share the last colour. Only a thin band along the edge has them.
_DEEPEST = 300
_MOST_VECTOR_CELLS = 40_000


class _Map(NamedTuple):
    variable: str
    label: str
    colours: str
    caption: str


_MAPS = {
    "phases": _Map(
        "depth_scale",
        r"depth scale $\xi_c$ (layers)",
        "viridis",
        "The depth scale: the number of layers over which a wide network forgets how its inputs differ.",
    ),
    "chi": _Map(
        "chi",
        r"gain of a layer $\chi$",
        "RdBu_r",
        "χ, the factor by which a layer multiplies a squared gradient. It is below 1 in order, and above 1 in chaos.",
    ),
    "correlation": _Map(
        "c_star", r"limit of the correlation $c^*$", "cividis", "The correlation that two inputs reach at great depth."
    ),
}


def phase_plots(stats: xr.Dataset) -> Iterator[Plot]:
    counts = stats["n_samples"]
    drawn = [dict(zip(map(str, counts.dims), at, strict=True)) for at in np.argwhere(counts.values > 0).tolist()]
    activation = table_in(stats.attrs, "spec").get("network", {}).get("activation") or ""
    planes = [(name_of(stats, at) or activation, stats.isel(at)) for at in drawn[:_MOST_PANELS]]
    shown = f" These are the first {len(planes)} of {len(drawn):,} cells." if len(planes) < len(drawn) else ""
    columns = 2 if len(planes) == 4 else min(len(planes), _MOST_COLUMNS)
    for name, kind in _MAPS.items():
        panels = math.ceil(len(planes) / columns), columns
        yield Plot(name, kind.caption + shown, partial(_draw, planes, kind), panels, (5.2, 3.6), legend_lines=2)


def _draw(planes: list[tuple[str, xr.Dataset]], kind: _Map, panels: np.ndarray) -> None:
    norm = _norm(kind.variable, [plane for _, plane in planes])
    entries: dict[str, Any] = {}
    for ax, titled in itertools.zip_longest(panels.ravel(), planes):
        if titled is None:
            ax.set_axis_off()
            continue
        ax.set_title(titled[0])
        entries |= _draw_plane(ax, titled[1], kind, norm)
    if entries:
        legend = panels[0, 0].figure.legend(entries.values(), entries.keys(), loc="lower center", ncols=len(entries))
        for text in legend.get_texts():
            text.set_parse_math(True)


def _norm(variable: str, planes: list[xr.Dataset]) -> Normalize:
    """One scale for all the panels."""
    from matplotlib.colors import LogNorm, Normalize

    if variable == "c_star":
        return Normalize(0, 1)
    values = np.concatenate([plane[variable].values[plane["phase"].values != "unbounded"] for plane in planes])
    values = values[(values > 0) & np.isfinite(values)]
    if variable == "chi":
        reach = np.clip(np.abs(np.log(values)).max(initial=0), 0.01, math.log(4))
        return LogNorm(math.exp(-reach), math.exp(reach))
    least = max(values.min(initial=_DEEPEST / 2), 0.1)
    return LogNorm(least, np.clip(values.max(initial=0), 2 * least, _DEEPEST))


def _draw_plane(ax: Axes, plane: xr.Dataset, kind: _Map, norm: Any) -> dict[str, Any]:
    """Returns the entries that it needs in the legend."""
    from matplotlib import patheffects
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    x, y = plane["weight_variance"].values, plane["bias_variance"].values
    is_unbounded = plane["phase"].values == "unbounded"
    entries: dict[str, Any] = {}
    values = np.where(is_unbounded, np.nan, plane[kind.variable].values)
    # Edges hide the seams that a PDF shows between cells. A log scale has no room for 0 or inf.
    cells: dict[str, Any] = {"edgecolors": "face", "linewidth": 0.3, "rasterized": values.size > _MOST_VECTOR_CELLS}
    mesh = ax.pcolormesh(x, y, values.clip(norm.vmin, norm.vmax), cmap=kind.colours, norm=norm, **cells)
    _colour_bar(ax, mesh, kind.label, values)
    edge = plane["critical_weight_variance"].values
    if (inside := (x[0] <= edge) & (edge <= x[-1])).any():
        halo = [patheffects.withStroke(linewidth=2.6, foreground="white")]
        if (inside[1:] & inside[:-1]).any():
            (entries[r"edge of chaos, $\chi = 1$"],) = ax.plot(*_joined(edge, y), "k-", path_effects=halo)
        else:  # ReLU has one point, on the frame
            dots = ax.plot(edge[inside], y[inside], "ko", path_effects=halo, clip_on=False, zorder=3)
            (entries[r"critical point, $\chi = 1$"],) = dots
    if is_unbounded.any():
        ax.pcolormesh(x, y, np.where(is_unbounded, 1, np.nan), cmap=ListedColormap([_UNBOUNDED]), **cells)
        entries[r"unbounded variance, $q^* = \infty$"] = Patch(facecolor=_UNBOUNDED)
    if (np.isnan(values) & ~is_unbounded).any():
        entries["no single value"] = Patch(facecolor=_UNKNOWN, edgecolor="0.5", linewidth=0.6)
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
    ax.set_xlabel(r"weight variance $\sigma_w^2$", parse_math=True)
    ax.set_ylabel(r"bias variance $\sigma_b^2$", parse_math=True)
    ax.grid(False)
    ax.spines[:].set_visible(True)
    _name_the_phases(ax, plane)
    return entries


def _joined(edge: np.ndarray, bias_variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With more points between these. An edge such as tanh's leaves σb² = 0 as its cube root, so they follow that."""
    places = np.arange(len(edge))
    between = np.linspace(0, places[-1], 8 * places[-1] + 1)
    return np.interp(between, places, edge), np.interp(between, places, np.cbrt(bias_variance)) ** 3


def _colour_bar(ax: Axes, mesh: Any, label: str, values: np.ndarray) -> None:
    from matplotlib import ticker
    from matplotlib.colors import LogNorm

    low, high = mesh.norm.vmin, mesh.norm.vmax
    beyond = bool((values < low - 1e-9).any()), bool((values > high + 1e-9).any())
    extend = {(False, False): "neither", (True, False): "min", (False, True): "max", (True, True): "both"}[beyond]
    box = ax.get_position()  # the bar and its label take the right of the panel
    ax.set_position((box.x0, box.y0, 0.81 * box.width, box.height))
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.04, 0, 0.04, 1)), extend=extend)
    bar.ax.grid(False)
    bar.set_label(label, parse_math=True)
    if isinstance(mesh.norm, LogNorm):
        few_fold = high / low < 5
        bar.locator = ticker.MaxNLocator(5, steps=[1, 2, 5]) if few_fold else ticker.LogLocator(subs=(1, 2, 5))
        bar.formatter = ticker.FuncFormatter(tick_label)
        bar.minorticks_off()


def _name_the_phases(ax: Axes, plane: xr.Dataset) -> None:
    """Each where it is farthest from its borders, if it has room."""
    from scipy.ndimage import distance_transform_edt

    # The plane's points may be spaced in any way, so it is looked at on an even grid.
    sides = {name: plane[name].values for name in ("bias_variance", "weight_variance")}
    even = {name: np.linspace(values[0], values[-1], 41) for name, values in sides.items()}
    phases = plane["phase"].sel(even, method="nearest").values
    for phase in ("ordered", "chaotic", "unbounded"):
        room = distance_transform_edt(np.pad(phases == phase, 1))[1:-1, 1:-1]
        if room.max() >= 5:
            roomiest = np.argwhere(room == room.max())
            row, column = roomiest[len(roomiest) // 2]
            box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "none", "alpha": 0.85}
            ax.text(
                even["weight_variance"][column], even["bias_variance"][row], phase, ha="center", va="center", bbox=box
            )

"""Power laws along an axis of a Dataset of estimates, and the width at which a distance becomes small."""

import math
from statistics import NormalDist

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from gmdist.errors import GmdistError, finite_number, suggest

_LEVEL = 0.95
_NO_FIT = (math.nan,) * 5
_QUANTILE = NormalDist().inv_cdf((1 + _LEVEL) / 2)
#: `width_needed` uses this many points, the nearest to its answer.
_NEAREST_POINTS = 3


def usable(stats: xr.Dataset, name: str) -> xr.DataArray:
    """Where an estimate stands clear of the noise, with an error bar that can be trusted."""
    return stats[f"{name}_resolved"] & stats[f"{name}_reliable"]


def fit_rate(stats: xr.Dataset, name: str, along: str) -> xr.Dataset:
    """Fit |name| = prefactor · along^slope through the resolved, reliable points, with a 95% interval.

    The interval widens when the points do not lie on a power law. Select a range of `along` first to fit part of it.
    """
    outputs = xr.apply_ufunc(
        power_law,
        *_points(stats, name, along),
        input_core_dims=[[along]] * 3,
        output_core_dims=[[]] * 5,
        vectorize=True,
    )
    long_names = {
        "slope": f"exponent of {name} in {along}",
        "slope_low": "lower end of the slope's 95% interval",
        "slope_high": "upper end of the slope's 95% interval",
        "prefactor": f"fitted |{name}| at {along} = 1",
        "points": "number of points that were fitted",
    }
    return _labelled(long_names, outputs).assign(points=lambda fit: fit.points.fillna(0).astype(int))


def width_needed(stats: xr.Dataset, name: str, along: str, below: float) -> xr.Dataset:
    """The value of `along` from which `name` stays under `below`, with a 95% interval.

    Between measured points this interpolates; past them it extrapolates and says so. It is inf
    where the distance levels off above `below`, and NaN where the data cannot tell.
    """
    below = finite_number("below", below)
    x, y, se = _points(stats, name, along)
    limit = xr.zeros_like(y)
    if name == "mmd2" and "mmd2_limit" in stats:
        limit = stats["mmd2_limit"].where(usable(stats, "mmd2_limit"), 0).compute()
    raw = [stats[name].compute(), stats[f"{name}_se"].where(stats[f"{name}_reliable"]).compute()]
    outputs = xr.apply_ufunc(
        _crossing,
        *[x, y, se, *raw, limit],
        kwargs={"below": below},
        input_core_dims=[[along]] * 6,
        output_core_dims=[[]] * 4,
        vectorize=True,
    )
    long_names = {
        "width": f"{along} from which {name} is below {below:g}",
        "width_low": "lower end of the 95% interval",
        "width_high": "upper end of the 95% interval",
        "extrapolated": "whether the width lies outside the measured points",
    }
    return _labelled(long_names, outputs).assign(extrapolated=lambda result: result.extrapolated.astype(bool))


def _labelled(long_names: dict[str, str], arrays: tuple[xr.DataArray, ...]) -> xr.Dataset:
    pairs = zip(long_names.items(), arrays, strict=True)
    return xr.Dataset({name: array.drop_attrs().assign_attrs(long_name=text) for (name, text), array in pairs})


def _points(stats: xr.Dataset, name: str, along: str) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    names = [str(each) for each in stats.data_vars if f"{each}_resolved" in stats]
    if name not in names:
        raise GmdistError(f"name: {name!r} is not an estimate in this Dataset; {suggest(name, names)}")
    axes = [str(dim) for dim in stats[name].dims if stats[dim].dtype.kind in "iuf"]
    if along not in axes:
        fix = suggest(along, axes) if axes else "it has none"
        raise GmdistError(f"along: {along!r} is not a numeric dimension of {name}; {fix}")
    good = usable(stats, name) & (stats[along] > 0)
    return stats[along].astype(float), stats[name].where(good).compute(), stats[f"{name}_se"].compute()


def power_law(x: np.ndarray, y: np.ndarray, se: np.ndarray) -> tuple[float, ...]:
    """Through the finite points: the slope, its interval's two ends, the prefactor and their number."""
    good = np.isfinite(y)
    x, y, se = x[good], y[good], se[good]
    if len(x) < 2 or y.min() < 0 < y.max():
        return _NO_FIT
    weights, logs = 1 / np.maximum(se / np.abs(y), 1e-12), (np.log(x), np.log(np.abs(y)))
    (slope, intercept), covariance = np.polyfit(*logs, 1, w=weights, cov="unscaled")
    quantile, dof = _QUANTILE, len(x) - 2
    if dof:
        misfit = math.sqrt(np.sum((weights * (logs[1] - slope * logs[0] - intercept)) ** 2) / dof)
        # Scatter that the error bars explain leaves the interval alone; more than that sets it.
        if misfit > 1 + 1 / math.sqrt(dof):
            quantile = misfit * float(stdtrit(dof, (1 + _LEVEL) / 2))
    half = quantile * math.sqrt(covariance[0, 0])
    return slope, slope - half, slope + half, math.exp(min(intercept, 709)), len(x)


def _crossing(*columns: np.ndarray, below: float) -> tuple[float, float, float, bool]:
    x, y, se, raw, raw_se, limit = (column[np.argsort(columns[0])] for column in columns)
    y = np.abs(y)
    above, surely_under = y >= below, (y < below) | (np.abs(raw) + 2 * raw_se < below)
    if not above.any():  # the first point that is surely under is an upper bound
        first = x[surely_under][0] if surely_under.any() else math.nan
        return first, math.nan, first, False
    last = np.flatnonzero(above)[-1]
    after = np.flatnonzero((y < below) & (x > x[last]))
    bound = x[surely_under & (x > x[last])].min(initial=math.inf)
    # A limit that the axis does not lower is a floor: the axis is the last hidden layer's width.
    if bound == math.inf and limit[-1] >= below and limit[-1] > 0.8 * limit[0]:
        return math.inf, math.inf, math.inf, True
    measured = np.flatnonzero(np.isfinite(y))
    chosen = measured[measured <= (after[:2].max() if len(after) else last)][-_NEAREST_POINTS:]
    if len(chosen) < 2:
        return math.nan, x[last], bound, True
    width, low, high = _where_one(x[chosen], y[chosen] / below, se[chosen] / below)
    if width == math.inf and bound < math.inf:
        return math.nan, x[last], bound, True
    if len(chosen) == 2:  # they cannot show how the curve bends
        low, high = x[last], bound
    return min(width, bound), min(low, bound), high, not len(after)


def _where_one(x: np.ndarray, y: np.ndarray, se: np.ndarray) -> tuple[float, float, float]:
    """Where log y = a + b log x + c/x falls to zero, with an interval. Narrow networks bend a power law so."""
    from scipy.interpolate import make_interp_spline

    logs, errors = np.log(y), np.maximum(se / y, 1e-12)
    u = np.log(x[0]) + np.sinh(np.linspace(0, 5, 2000))

    def basis(at: np.ndarray) -> np.ndarray:
        return np.stack([np.ones_like(at), at, x[0] * np.exp(-at)][: len(x)], axis=1)

    def root(curve: np.ndarray) -> float:
        for i in np.flatnonzero((curve[:-1] >= 0) & (curve[1:] < 0))[:1]:
            return math.exp(u[i] + (u[i + 1] - u[i]) * curve[i] / (curve[i] - curve[i + 1]))
        return math.inf if curve[-1] >= 0 else x[0]

    solve = np.linalg.inv(basis(np.log(x)))
    bent, chords = basis(u) @ solve @ logs, make_interp_spline(np.log(x), logs, k=1)(u)
    # What the series leaves out is taken to be no more than its last term adds to the chords.
    margin = _QUANTILE * np.linalg.norm(basis(u) @ solve * errors, axis=1) + np.abs(bent - chords)
    bends = abs(solve[-1] @ logs) > _QUANTILE * np.linalg.norm(solve[-1] * errors)
    width = root(bent if bends else chords)
    return width, min(root(bent - margin), width), max(root(bent + margin), width)

"""Where a deep, infinitely wide network takes the variance of one input, and the correlation of two.

The maps are those of Poole et al., arXiv:1606.05340, in the terms of `wide_unit.py`. A layer turns the signal s into
σw² E φ², and the gap into distance / E φ². Each function solves for many weight variances at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize.elementwise import find_minimum, find_root

from gmdist.theory.wide_unit import WideUnit

#: A χ, or another factor per layer, that is this near to 1 is critical. `init="critical"` keeps eight digits.
CRITICAL_WITHIN = 1e-7
#: Past this variance, the means are known only for powers, such as ReLU.
LARGEST_VARIANCE = 1e17
#: The logarithms of the signals at which a map is looked at. Far from 1, an activation is like a power.
_LADDER = np.r_[np.arange(-690.0, -40, 25), np.arange(-40, 39.1, 0.5), np.arange(40.0, 691, 25)]
_FIRST_LAYERS = 50
#: The steps of the quadrature for two inputs. A result counts once the next step agrees with it.
_STEPS, _AGREEMENT = (0.1, 0.05, 0.025, 0.0125, 0.00625), 1e-8
_MOST_ITERATIONS, _SOLVED = 40, 1e-11
#: No fixed point is sought below these gaps: for a continuous activation, and for one that jumps.
_LEAST_GAP, _LEAST_GAP_WITH_JUMPS = 1e-11, 1e-24


class Signal(NamedTuple):
    #: It is 0 if it dies out, inf if it grows for ever, and NaN if it settles out of reach.
    limit: np.ndarray
    #: Whether another start has another limit.
    depends_on_start: np.ndarray


class Gap(NamedTuple):
    limit: np.ndarray
    #: E φ′(u)φ′(v) there. It is NaN where the limit is 0, and where no quadrature resolves it.
    slope: np.ndarray


def settled_signal(unit: WideUnit, weight_variance: np.ndarray, start: np.ndarray) -> Signal:
    """The limit of s ↦ σw² E φ² from `start`: the nearest fixed point in the direction of travel."""
    if unit.activation.homogeneous:
        return _of_a_linear_map(weight_variance * unit.activation.side_moment(2), unit.bias_variance, start)

    def log_gain(log_signal: np.ndarray) -> np.ndarray:
        """log(E φ² / s), held finite for the solvers."""
        squares = unit.square(np.exp(log_signal.ravel())).reshape(log_signal.shape)
        return np.log(np.nan_to_num(squares, nan=1e308).clip(1e-320, 1e308)) - log_signal

    ladder = _LADDER if unit.activation.sides else _LADDER[np.exp(_LADDER) < LARGEST_VARIANCE]
    ladder, gains = _with_turning_points(log_gain, ladder)
    log_weight, at = np.log(weight_variance), np.log(start).clip(ladder[0], ladder[-1])
    if (np.diff(gains + ladder) < -1e-6).any():  # a map that falls somewhere can leap over a fixed point
        for _ in range(_FIRST_LAYERS):
            at = (at + log_weight + log_gain(at)).clip(ladder[0], ladder[-1])

    direction = _sign_beyond_rounding(log_weight + log_gain(at), at)
    signs = _sign_beyond_rounding(log_weight[:, None] + gains, ladder)  # over (weight variance, rung)
    way_ahead = direction[:, None] * (ladder - at[:, None])
    turns_back = (way_ahead > 0) & (signs == -direction[:, None])
    limit = np.select([direction > 0, direction < 0], [math.inf, 0.0], np.exp(at))
    if (stops := turns_back.any(axis=1)).any():
        rung = ladder[np.where(turns_back, way_ahead, math.inf).argmin(axis=1)]
        bracket = np.minimum(at, rung)[stops], np.maximum(at, rung)[stops]
        limit[stops] = np.exp(_root(lambda x, log_weight: log_weight + log_gain(x), bracket, log_weight[stops]))
    # It may be only the bias, or a huge σw², that keeps it rising at the ladder's top.
    unbiased = WideUnit(unit.activation, unit.bias, 0.0).square(np.array([LARGEST_VARIANCE])) / LARGEST_VARIANCE
    can_diverge = (unit.growth > 0) & ~(weight_variance * unbiased < 1 - CRITICAL_WITHIN)
    limit[np.isinf(limit) & ~can_diverge] = np.nan
    if not unit.activation.sides and unit.bias_variance > LARGEST_VARIANCE:
        limit[np.isfinite(limit)] = np.nan
    has_an_unstable_point = (np.maximum.accumulate(signs < 0, axis=1) & (signs > 0)).any(axis=1)
    return Signal(limit, has_an_unstable_point | (direction == 0) & ((signs == 0).sum(axis=1) > 1))


def _of_a_linear_map(factor: np.ndarray, bias_variance: float, start: np.ndarray) -> Signal:
    """s ↦ factor · (s + σb²)."""
    stays = (np.abs(factor - 1) <= CRITICAL_WITHIN) & (bias_variance == 0)
    contracts = factor < 1 - 1e-15
    settled = factor * bias_variance / np.where(contracts, 1 - factor, 1)
    return Signal(np.select([stays, contracts], [start, settled], math.inf), stays)


def _sign_beyond_rounding(log_growth: np.ndarray, log_signal: np.ndarray) -> np.ndarray:
    """The closed forms take an arcsine near 1, whose rounding grows as √s."""
    rounding = 1e-12 + 4e-16 * np.exp(np.minimum(log_signal, 40) / 2)
    return np.asarray(np.sign(log_growth) * (np.abs(log_growth) > rounding))


def _with_turning_points(
    function: Callable[[np.ndarray], np.ndarray], ladder: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ladder with the function's extrema, and its values. Two roots then never lie between the same rungs."""
    values = function(ladder)
    before, after = np.diff(values)[:-1], np.diff(values)[1:]
    turns = 1 + np.flatnonzero((before * after < 0) & (np.abs(before - after) > 1e-7))
    if not len(turns):
        return ladder, values
    bracket, sign = (ladder[turns - 1], ladder[turns], ladder[turns + 1]), np.sign(after[turns - 1])
    found = find_minimum(lambda x, sign: sign * function(x), bracket, args=(sign,), tolerances={"xatol": 1e-6})
    ladder, first = np.unique(np.r_[ladder, found.x[found.success]], return_index=True)
    return ladder, np.r_[values, (sign * found.f_x)[found.success]][first]


def _root(function: Callable[..., np.ndarray], bracket: tuple[np.ndarray, np.ndarray], *args: np.ndarray) -> np.ndarray:
    """NaN where the function does not change its sign."""
    found = find_root(function, bracket, args=args, tolerances={"xatol": 1e-13, "fatol": 1e-15})
    return np.where(found.success, found.x, np.nan)


def settled_gap(unit: WideUnit, signal: np.ndarray) -> Gap:
    """The stable fixed point of the gap, at signals where a gap of 0 is unstable.

    The correlation map is convex, so the factor by which a layer multiplies the gap falls as the gap grows.
    The fixed point is where that factor is 1.
    """
    square = unit.square(signal)
    gap, slope = np.full((2, len(signal)), np.nan)

    def log_factor(log_gap: np.ndarray, signal: np.ndarray, square: np.ndarray) -> np.ndarray:
        return np.log(unit.distance_by_duals(signal, np.exp(log_gap)).clip(1e-300) / square) - log_gap

    least = unit.least_gap_for_duals(signal)
    if unit.activation.odd and not unit.bias_variance:  # E φ = 0, so independent inputs stay so
        gap[:] = 1
    elif (able := least < 1).any():
        widest = np.zeros(able.sum())
        roots = np.exp(_root(log_factor, (np.log(least[able]), widest), signal[able], square[able]))
        gap[able] = np.where(log_factor(widest, signal[able], square[able]) > -1e-13, 1, roots)
    if (known := gap >= least).any():
        slope[known] = unit.slope_by_duals(signal[known], gap[known])
    for i in np.flatnonzero(~known):
        above = np.fmax(gap[i], min(least[i], 1))
        gap[i], slope[i] = _gap_by_quadrature(unit, signal[i], square[i], above)
    return Gap(gap, slope)


def _gap_by_quadrature(unit: WideUnit, signal: float, square: float, gap: float) -> tuple[float, float]:
    """By Newton's method, from a gap at or above the fixed point, with a finer rule until that changes nothing."""
    least, last_slope = _LEAST_GAP_WITH_JUMPS if unit.has_jumps else _LEAST_GAP, math.nan
    for step in _STEPS:
        gap = max(gap, 1e3 * least)
        for _ in range(_MOST_ITERATIONS):
            distance, slope = unit.pair_by_quadrature(signal, gap, step)
            factor, local_factor = distance / square / gap, slope * signal / square
            if abs(factor - 1) < _SOLVED or (gap == 1 and factor > 1):
                break
            gap = _next_gap(gap, factor, local_factor, in_logarithms=unit.has_jumps)
            if not gap > least:
                slope, gap = math.inf, 0.0
                break
        else:
            slope = math.nan
        if slope == last_slope == math.inf:
            return 0.0, math.nan
        if abs(slope - last_slope) * signal / square < _AGREEMENT:
            return gap, slope
        last_slope = slope
    return math.nan, math.nan


def _next_gap(gap: float, factor: float, local_factor: float, *, in_logarithms: bool) -> float:
    """A step of Newton's method towards factor = 1. The factor's derivative is (local_factor − factor) / gap.

    The factor is nearly linear in a small gap if φ is continuous, and nearly a power of it if φ jumps.
    """
    if not 0 < local_factor < factor:
        return gap / 10 if factor < 1 else min(2 * gap, 1)
    if in_logarithms:
        return math.exp(min(math.log(gap) + max(math.log(factor) / (1 - local_factor / factor), -10), 0))
    return min(gap * max(1 + (factor - 1) / (factor - local_factor), 0.03), 1)

"""What evaluating a user's activation at many points shows: its values in outline, its jumps, its precision."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

_BINS, _POINTS_PER_BIN = 72, 2000
_MOST_JUMPS = 16
#: Between neighbouring points, a jump is this many times the steps beside it.
_ABRUPT = 20
#: Halving the space between neighbouring points this often leaves only float64's rounding.
_BISECTIONS = 45


@cache
def _points() -> Tensor:
    """From −1e9 to 1e9, evenly in the logarithm down to ±1e-9."""
    sizes = torch.logspace(-9, 9, _BINS * _POINTS_PER_BIN // 2, dtype=torch.float64)
    return torch.cat([-sizes.flip(0), sizes])


def outline(function: Function) -> tuple[float, ...]:
    """Means over ranges of z. Unlike values at single points, they move when a threshold does."""
    values = function(_points()).nan_to_num()
    return tuple((values / (values.abs() + _points().abs())).view(_BINS, -1).mean(1).tolist())


def jumps(function: Function) -> tuple[float, ...]:
    """Where it jumps, away from zero; if there are many, those nearest to ±1."""
    z, values = _points(), function(_points()).nan_to_num()
    steps = values.diff().abs()
    beside = torch.maximum(steps.roll(1), steps.roll(-1))
    # Rounding makes steps too, but only ones that are tiny beside z.
    found = (steps > _ABRUPT * beside) & (steps > 1e-4 * z[1:].abs()) & (z[:-1] * z[1:] > 0)
    low, high = z[:-1][found], z[1:][found]
    nearest = low.abs().log().abs().argsort()[:_MOST_JUMPS]
    low, high = low[nearest], high[nearest]
    if not len(low):
        return ()
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_left = (function(middle) - function(low)).abs() > (function(high) - function(middle)).abs()
        low, high = torch.where(is_left, low, middle), torch.where(is_left, middle, high)
    return tuple(sorted(low.tolist()))


def holds_in_float32(function: Function) -> bool:
    """False if it cancels, as sigmoid(z) − ½ does near zero, where float32 would leave only rounding."""
    z = _points()[::50].float()
    z = z[z.abs() < 50]
    single, double = function(z).double(), function(z.double())
    overflows = double.abs() > 1e37  # which is no loss of precision, and is noticed elsewhere
    return bool((torch.isclose(single, double, rtol=1e-4, atol=1e-30) | overflows).all())

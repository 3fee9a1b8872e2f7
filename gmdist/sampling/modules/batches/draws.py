"""A tape's random steps, from gmdist's own generator. The counter names the module and the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, uint32
from scipy.special import ndtr
from torch import Tensor

from gmdist.io.own_code.tape import NotReplayable, Step, named_arguments
from gmdist.network.laws import CUT_STD
from gmdist.runtime.jit import borrowing_kernel
from gmdist.runtime.lanes import LANES, convert, full, if_less, load, store
from gmdist.sampling.backends.cpu.generator import Normal, TruncatedNormal, next_pair, next_word, philox

_LANE_NUMBERS = np.arange(LANES, dtype=uint32)
#: A normal law has less than 1e-18 of its mass beyond this many standard deviations.
_OUT_OF_REACH = 9.0


class _Unit(NamedTuple):
    """Uniform on [0, 1) with 24 bits, as torch's float32 is, once multiplied by `unit`."""

    unit: float = 2.0**-24

    def pair(law: Any, state: Any) -> Any:
        state, first = next_word(state)
        state, second = next_word(state)
        return state, convert(first >> 8, float32), convert(second >> 8, float32)


class _Coin(NamedTuple):
    #: It gives 1 if 31 random bits are at most this.
    most: int
    unit: float = 1.0

    def pair(law: Any, state: Any) -> Any:
        state, first = next_word(state)
        state, second = next_word(state)
        one, zero = full(1.0, float32), full(0.0, float32)
        return state, if_less(law.most, first >> 1, zero, one), if_less(law.most, second >> 1, zero, one)


@borrowing_kernel
def _fill(law: Any, out: Any, count: int, size: int, scale: float, shift: float, place: Any, lanes: Any) -> None:
    """A module's last lanes spill into the next one's row, which is written afterwards, or into spare room."""
    key, first, stream = place
    for row in range(count):
        module = first + row
        low, high = full(module & 0xFFFFFFFF, uint32), full(module >> 32, uint32)
        state = philox(load(lanes, 0), full(stream, uint32), low, high, key & 0xFFFFFFFF, key >> 32)
        for at in range(row * size, (row + 1) * size, 2 * LANES):
            state, one, other = next_pair(law, state)
            store(out, at, one * scale + shift)
            store(out, at + LANES, other * scale + shift)


@dataclass(frozen=True)
class Streams:
    """Those of one step, for consecutive modules. Numbers come over (module, size), on the CPU."""

    #: 63 bits.
    key: int
    first: int
    count: int
    step: int
    size: int

    def of(self, law: Any, dtype: torch.dtype, scale: float = 1.0, shift: float = 0.0, part: int = 0) -> Tensor:
        if dtype != torch.float32:  # scaled afterwards, since float32 may lack the range or the digits
            return self.of(law, torch.float32, part=part).double().mul_(scale).add_(shift).to(dtype)
        out = torch.empty(self.count * self.size + 2 * LANES, dtype=dtype, device="cpu")
        place = self.key, self.first, 2 * self.step + part
        _fill(law, out.numpy(), self.count, self.size, scale * law.unit, float(shift), place, _LANE_NUMBERS)
        return out[: self.count * self.size].view(self.count, self.size)

    def fine_uniform(self) -> Tensor:
        """On (0, 1), with 48 bits."""
        fine = self.of(_Unit(), torch.float64, 2.0**-24, 2.0**-49, part=1)
        return fine.add_(self.of(_Unit(), torch.float32))


Draw = Callable[[Streams], Tensor]


def own_draw(step: Step) -> Draw | None:
    """What gives the tensor that this step fills or makes. Without one, the step draws from torch's generator."""
    dtype = step.written[0].dtype
    if step.name == "randperm":
        return lambda streams: streams.fine_uniform().argsort(1).to(dtype)
    # Torch's half types have laws of their own, from fewer bits.
    if dtype not in (torch.float32, torch.float64) and not (step.name == "bernoulli_" and not dtype.is_complex):
        return None
    if step.name == "truncated_normal_":
        return _truncated_normal(dtype, *step.arguments[1:])
    given = named_arguments(step.operation, step.arguments, step.keywords)
    if not all(isinstance(given.get(name, 0), int | float) for name in ("mean", "std", "p")):
        return None
    if step.name in ("uniform_", "uniform", "rand", "rand_like"):
        return _uniform(dtype, given.get("from", 0.0), given.get("to", 1.0))
    if step.name in ("normal_", "normal", "randn", "randn_like"):
        return lambda streams: streams.of(Normal(), dtype, given.get("std", 1.0), given.get("mean", 0.0))
    if step.name in ("bernoulli_", "bernoulli") and "p" in given:
        return lambda streams: streams.of(_Coin(round(given["p"] * 2**31) - 1), torch.float32).to(dtype)
    return None


def _uniform(dtype: torch.dtype, low: float, high: float) -> Draw:
    if dtype == torch.float64:
        return lambda streams: streams.fine_uniform().mul_(high - low).add_(low)
    return lambda streams: streams.of(_Unit(), dtype, high - low, low)


def _truncated_normal(dtype: torch.dtype, mean: float, std: float, low: float, high: float) -> Draw:
    below, above = (low - mean) / std, (high - mean) / std
    if min(-below, above) > _OUT_OF_REACH:  # as with a small `std` and the default bounds
        return lambda streams: streams.of(Normal(), dtype, std, mean)
    if math.isclose(below, -2) and math.isclose(above, 2):
        return lambda streams: streams.of(TruncatedNormal(), dtype, std * CUT_STD, mean).clamp_(low, high)
    # By the quantile function, mirrored into the lower tail, where floats have the digits.
    sign = -1 if below + above > 0 else 1
    start, stop = sorted(float(ndtr(sign * each)) for each in (below, above))
    if stop - start < max(1e-290, 1e-8 * stop):
        raise NotReplayable("it truncates a normal law to a range of almost no mass")

    def draw(streams: Streams) -> Tensor:
        standard = torch.special.ndtri(streams.fine_uniform().mul_(stop - start).add_(start))
        return standard.mul_(sign * std).add_(mean).clamp_(low, high).to(dtype)

    return draw

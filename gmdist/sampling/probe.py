"""An unbiased estimate of E[φ(z)² | h] from the units of the last hidden layer, with its error.

It averages φ(z)² − slope · (z² − q). Two things cut the noise: z and −z are equally likely, and E z² = q.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gmdist.network import Activation, Architecture, Ending
from gmdist.network.laws import law
from gmdist.theory.mixing import SLOPE_COUNT, has_exact_mixing, power_curve

NO_SLOPES = np.zeros(SLOPE_COUNT, np.float32)


class Probe(NamedTuple):
    """Some units' terms, over (input, network): their mean, and the root of their summed squares about it.

    Both are arrays, or tensors while they are still on a card.
    """

    units: int
    mean: Any
    scatter: Any

    def merged(self, other: "Probe") -> "Probe":
        units, gap = self.units + other.units, other.mean - self.mean
        between = gap * math.sqrt(self.units * other.units / units)
        hypot = np.hypot if isinstance(gap, np.ndarray) else type(gap).hypot
        scatter = hypot(hypot(self.scatter, other.scatter), between)
        return Probe(units, self.mean + gap * (other.units / units), scatter)

    def estimate(self, scale: float) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(self.mean, 0) * scale, self.scatter * (scale / math.sqrt(self.units * (self.units - 1)))


def term(z: Any, h: Any, mirrored: Any, slope: Any) -> Any:
    """One unit's term, less slope · q, from h = φ(z) and φ(−z). For tensors and for lanes."""
    return (h * h + mirrored * mirrored) * 0.5 - slope * z * z


def probe_units(architecture: Architecture) -> int:
    """How many last-layer units estimate V: the network's own, and more while they cost little."""
    ending = architecture.ending
    assert ending is not None
    if has_exact_mixing(ending):
        return ending.last.width
    weights = sum(each.fan_in * each.width for each in architecture.affines if each.fan_in * each.width < math.inf)
    affordable = weights // (4 * ending.last.fan_in)
    return max(ending.last.width, 8 if ending.activation.smooth else 64, min(64, affordable))


def slopes_for(ending: Ending) -> np.ndarray:
    """The slope at each q, as `PowerCurve.slopes_by_bits` is indexed."""
    activation, laws = ending.activation, ending.last.laws
    # Under a heavy law, z² would add its tail to a bounded φ².
    heavy = max(laws.weight_law.cumulant, laws.bias_law.cumulant) > 0
    # A steep φ² would make the mean negative, and nothing is known of a user's.
    if activation.sides is not None or not activation.smooth or (heavy and not activation.growth):
        return NO_SLOPES
    return power_curve(activation, law("normal"), 0.0).slopes_by_bits


@cache
def term_sizes(activation: Activation, *, float32: bool) -> tuple[float, float]:
    """Terms are about as large as q held between these. They are divided by that, so that squares stay in range."""
    vanishes = activation.sides is None and activation.is_zero(np.zeros(1))[0]
    return (1e-30 if float32 else 1e-290) if vanishes else 1.0, math.inf if activation.growth else 1.0

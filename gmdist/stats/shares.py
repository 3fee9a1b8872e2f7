"""A layer's units, as far as three sums of their shares p = h² / Σh² tell.

Put the mass p at each p. Then 1, Σp², Σp³ and Σp⁴ are that measure's first moments, and two quadrature rules have
them too: Gauss's, with two nodes, and Lobatto's, with one node between 0 and the largest share that can be. Where a
function's fourth derivative keeps its sign, the two bracket its integral (the inequalities of Chebyshev and Markov).
Either rule is a layer with units of just two sizes, apart from some of size zero.
"""

from typing import NamedTuple

import numpy as np

from gmdist.runtime.jit import kernel

#: A relative spread of the shares below this is rounding.
_ALL_ALIKE = 1e-10
_TINY = 1e-300
_NEWTON_STEPS = 4


class TwoSizes(NamedTuple):
    """Arrays are over networks."""

    #: Σp², Σp³ and Σp⁴.
    sums: tuple[np.ndarray, ...]
    small: np.ndarray
    large: np.ndarray

    @classmethod
    def typical(cls, sums: tuple[np.ndarray, ...]) -> "TwoSizes":
        """Gauss's rule. It is exact for a layer whose live units have at most two sizes."""
        return cls(sums, *_gauss_nodes(*sums))

    @classmethod
    def extreme(cls, sums: tuple[np.ndarray, ...]) -> "TwoSizes":
        """Lobatto's rule, which errs the other way."""
        second, third, fourth = sums
        large = np.sqrt(np.sqrt(fourth))
        small = (large * third - fourth) / np.maximum(large * second - third, _ALL_ALIKE * third + _TINY)
        return cls(sums, np.clip(small, 0, large), large)

    def masses(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of the layer that the small units have together, and that of the large ones."""
        second, third, _ = self.sums
        of_large = np.clip((third - self.small * second) / np.maximum(self.large - self.small, _TINY), 0, second)
        large = np.minimum(of_large / np.maximum(self.large, _TINY), 1)
        return np.minimum((second - of_large) / np.maximum(self.small, _TINY), 1 - large), large


def largest_share(sums: tuple[np.ndarray, ...]) -> np.ndarray:
    """The most that one unit can have: the share p at which the others' (Σp²)(Σp⁴) has fallen to their (Σp³)²."""
    second, third, fourth = sums
    p = np.sqrt(np.sqrt(fourth))
    for _ in range(_NEWTON_STEPS):
        excess = (second - p * p) * (fourth - (p * p) ** 2) - (third - p * p * p) ** 2
        slope = p * (6 * third * p - 4 * second * p * p - 2 * fourth)
        p = p - np.clip(excess / np.minimum(slope, -_TINY), 0, p / 4)
    return p


@kernel
def _gauss_nodes(second: np.ndarray, third: np.ndarray, fourth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    small, large = np.empty(len(second)), np.empty(len(second))
    for i in range(len(second)):
        mean = second[i]
        variance = max(third[i] - mean * mean, 0.0)
        skew = fourth[i] - mean * (3 * variance + mean * mean)
        lean = skew / (2 * variance) if variance > _ALL_ALIKE * third[i] else 0.0
        reach = np.sqrt(lean * lean + variance)
        small[i], large[i] = max(mean + lean - reach, 0.0), min(mean + lean + reach, 1.0)
    return small, large

"""What rounding does to the distance between two inputs. Tensors are (input, network).

An input's *gap* is its distance to the nearest earlier input, relative to its size. The size counts the bias that is
about to be added, since that is what a difference is rounded against. At a gap of zero the input is a *twin* of
that *partner*. A twin's values are copied from its partner's, because a QR factor or a BLAS call rounds two equal
columns differently, and a chaotic network would amplify that until they were unrelated.
"""

import math
import sys
from collections.abc import Callable

import numpy as np
from torch import Tensor

from gmdist.sampling.backends.base import Nearest
from gmdist.sampling.trace import Loss

EPSILON = sys.float_info.epsilon
#: A gap below `FAR` keeps under four digits in float32, so float64 takes over. One that falls below this before it
#: is seen has too few digits left to go on from.
RUINED_IN_FLOAT32 = 1e-5
#: A lost gap that grows past this has made rounding larger than an output's own error.
_AMPLIFIED = 1e-6
#: A loss in fewer of a block's networks than this is a rare accident, which moves no probability by more.
_NOTABLE_SHARE = 0.01


class NeedsFloat64(Exception):
    """Float32 has already lost something, so the block must start again."""


def least_gap(units: int) -> float:
    """The smallest gap of which float64 keeps about a digit. The rounding of a sum grows as the root of its length."""
    return EPSILON * (8 + math.sqrt(min(units, 2**14)))


class LostGaps:
    """The gaps of one block that fell below float64's rounding, and those of them that later grew again."""

    def __init__(self, amplified_from: float = _AMPLIFIED) -> None:
        self._amplified_from = amplified_from
        #: One more than the partner that each input was first confused with, or 0.
        self._lost_to: Tensor | None = None
        self._amplified: Tensor | None = None

    def follow(self, nearest: Nearest, lost: Tensor | None) -> None:
        """Read one layer. `lost` marks any gaps that are lost in it."""
        if self._lost_to is not None:
            grown = (self._lost_to > 0) & (nearest.gaps > self._amplified_from)
            self._amplified = grown if self._amplified is None else self._amplified | grown
        if lost is not None:
            found = (nearest.partners + 1) * lost
            self._lost_to = found if self._lost_to is None else self._lost_to.where(self._lost_to > 0, found)

    def merged(self, nearest: Nearest) -> Tensor | None:
        """Where inputs are twins only because their gap was lost, if any may be."""
        return None if self._lost_to is None or not nearest.has_twins else (self._lost_to > 0) & (nearest.gaps == 0)

    def amplified(self) -> np.ndarray | None:
        """Where later layers amplified the rounding that replaced a difference, if any may have."""
        return None if self._amplified is None else self._amplified.cpu().numpy()

    def loss(self, amplified_elsewhere: Callable[[], np.ndarray] | None = None) -> Loss | None:
        """What float64 has lost in a notable share of the networks.

        Given `amplified` of some fixed networks, those decide whether amplification is notable, and not this block.
        """
        if self._lost_to is None:
            return None
        lost_to, amplified = self._lost_to.long().cpu().numpy(), self.amplified()
        notable = np.flatnonzero((lost_to > 0).mean(axis=1) > _NOTABLE_SHARE)
        wrong = np.zeros(lost_to.shape, bool) if amplified is None else amplified
        judged = amplified_elsewhere() if amplified_elsewhere and wrong.any() else wrong
        wrong &= judged.mean(axis=1, keepdims=True) > _NOTABLE_SHARE
        if wrong.any():
            notable = np.flatnonzero(wrong.any(axis=1))
        pairs = [(int(np.bincount(lost_to[j])[1:].argmax()), int(j)) for j in notable]
        return Loss(pairs, wrong) if pairs else None

"""The trace of a chain, whose fast paths report each layer by its norm."""

from typing import Any

import numpy as np

from gmdist.runtime.floats import FLOAT64_NORMS
from gmdist.sampling.trace import Sums, Trace


class ChainTrace(Trace):
    def enter(self, index: int, norm: Any, root_fourth: Any, shares: Any = None, *, checked: bool = False) -> None:
        """Note the `Sums` of what enters an affine map, and which networks have left float64's range."""
        layers = self.ensemble.architecture.affines
        if index == len(layers) - 2:
            self.before_last = Sums(norm, root_fourth)
        elif index == len(layers) - 1:
            self.before_readout = Sums(norm, root_fourth, shares)
        if checked:
            return
        layer, (low, high) = layers[index], FLOAT64_NORMS
        gain = layer.weight_variance
        lost = ~(norm <= high / max(gain, 1))
        if layer.bias_variance < low:  # a bias makes up for a layer that fades
            lost |= (norm > 0) & (norm < low / min(gain * layer.fan_in, 1))
        if not isinstance(lost, np.ndarray) or lost.any():  # asking a card would mean waiting for it
            self.out_of_range = lost if self.out_of_range is None else self.out_of_range | lost

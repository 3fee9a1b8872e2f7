"""From the few sums that a forward pass leaves, to the variables that are stored of each network."""

from typing import Any, NamedTuple

import numpy as np

from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.probe import Probe
from gmdist.theory.mixing import unit_power

#: Squared norms that each type carries through the next layer at its full precision.
FLOAT32_NORMS, FLOAT64_NORMS = (1e-26, 1e26), (1e-290, 1e290)
#: A sum of ± terms whose square is below this share of its variance has cancelled exactly.
TIE = 1e-24
#: A squared norm that would underflow is held here.
LEAST_NORM = 1e-300


def input_norm(rows: np.ndarray) -> float:
    """Σx², kept above zero where it underflows, so that the input does not pass for a zero one."""
    return max(float(np.sum(rows**2)), min(float(np.abs(rows).max()), LEAST_NORM))


class Loss(NamedTuple):
    """Distinct inputs that came closer, in some layer, than float64 resolves."""

    #: Their indices.
    pairs: list[tuple[int, int]]
    #: Over (input, network): where later layers amplified the rounding that replaced their difference.
    wrong: np.ndarray

    def __str__(self) -> str:
        named = ", ".join(map(str, self.pairs[:3]))
        more = f" and {len(self.pairs) - 3} more pairs" if len(self.pairs) > 3 else ""
        cause = f"inputs: {named}{more} come closer in some layer than float64 resolves"
        if self.wrong.any():
            return (
                f"{cause}, and later layers amplify the rounding into wrong outputs; "
                "move them apart, make them equal, or lower the depth or weight_variance"
            )
        return f"{cause}, so each output is right but their difference is only rounding"


class Trace:
    """What one block of networks leaves behind. Arrays are (input, network).

    While a block is on a card they are tensors there, so that all can be downloaded at once.
    """

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        self.output: np.ndarray
        self.preactivations: list[np.ndarray] = []
        self.probe: Probe | None = None
        self.loss: Loss | None = None
        self._norms: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        self._lost: np.ndarray | None = None

    def enter(self, index: int, norm: Any, root_fourth: Any, *, checked: bool = False) -> None:
        """Note Σh² and √Σh⁴ of what enters an affine map, and which networks have left float64's range."""
        if index >= self.ensemble.network.depth - 1:
            self._norms[index] = norm, root_fourth
        if checked:
            return
        layer, (low, high) = self.ensemble.layers[index], FLOAT64_NORMS
        gain = layer.weight_variance
        lost = ~(norm <= high / max(gain, 1))
        if layer.bias_variance < low:  # a bias makes up for a layer that fades
            lost |= (norm > 0) & (norm < low / min(gain * layer.fan_in, 1))
        if not isinstance(lost, np.ndarray) or lost.any():  # asking a card would mean waiting for it
            self._lost = lost if self._lost is None else self._lost | lost

    def variables(self) -> dict[str, np.ndarray]:
        """Each variable as (network, input, ...). A network that left float64's range has a NaN output."""
        network, (last, readout) = self.ensemble.network, self.ensemble.layers[-2:]
        (norm, root_fourth), (last_norm, last_root_fourth) = self._norms.values()
        spread = last.weight_variance * norm
        q = spread + last.bias_variance if last.bias_variance else spread
        values = {"output": self.output, "preactivation_variance": q}
        if self.probe is None:
            power = unit_power(network, last, spread, None if root_fourth is None else root_fourth**2)
            values["mixing_variance"] = network.weight_variance * power
        else:
            values["mixing_variance"], values["mixing_variance_se"] = self.probe.estimate(network.weight_variance)
        if network.weight_law.rotation_invariant:
            values["readout_variance"] = readout.weight_variance * last_norm
        if last_root_fourth is not None:
            # Two entries of an orthogonal readout have E[w₁² w₂²] = Var(w)² · d / (d + 2).
            d = np.float64(readout.fan_in)
            distinct_pairs = 1 - (last_root_fourth / np.maximum(last_norm, LEAST_NORM)) ** 2
            values["readout_pair"] = distinct_pairs * d / max(d - 1, 1) * d / (d + 2)
        if self._lost is not None:
            values["output"] = np.where(self._lost, np.nan, self.output)
        if self.loss is not None:
            values["output"] = np.where(self.loss.wrong, np.nan, values["output"])
        result = {name: array.T for name, array in values.items()}
        if self.preactivations:
            result["preactivation"] = np.stack(self.preactivations).T
        return result

"""A network with its inputs and seed, the method that draws it, and what is kept of a draw. No torch here.

The choice of method decides which random numbers a network gets, so it belongs to the stream version too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network import Layer, Network
from gmdist.network.inputs import Inputs
from gmdist.sampling.identity import stream_key
from gmdist.theory.mixing import has_exact_mixing

MIN_SAMPLES = 8  # for statistics
MAX_SAMPLES = 4 * 10**9  # a draw's index is one 32-bit word of its counter
MAX_SEED = 2**128
#: Of two adjacent layers with i.i.d. weights, one is held in memory, with at most this many values a network.
MAX_HELD = 2**22
#: An orthogonal layer is held whole, and not in tiles, up to this many values a network.
_HELD_VALUES = 2**19

LONG_NAMES = {
    "output": "output of the network",
    "mixing_variance": "V: variance of the output, less its bias, if the last hidden layer were infinitely wide",
    "mixing_variance_se": "standard error of V, where it is estimated",
    "preactivation_variance": "q: variance of a last-hidden-layer pre-activation, given the layers before it",
    "readout_variance": "U: variance of the output, less its bias, given the last hidden layer",
    "readout_pair": "mean of Y₁² Y₂² given the last hidden layer, over U²",
    "preactivation": "pre-activation of one unit of each hidden layer",
}

#: Up to this width, drawing each unit is quicker than a binomial and a χ².
_WIDEST_BY_UNITS = 32


@dataclass(frozen=True, eq=False)
class Ensemble:
    network: Network
    inputs: Inputs
    seed: int
    #: Whether to keep one pre-activation of each hidden layer. It changes no draw.
    by_layer: bool = False

    def __post_init__(self) -> None:
        for layer in self.layers:
            held = layer.fan_in * self.inputs.count
            if not self.network.weight_law.rotation_invariant and layer.width > self.tile and held > MAX_HELD:
                raise GmdistError(
                    f"widths: {layer.fan_in:,} units next to {layer.width:,} need {layer.fan_in * layer.width:.1e} "
                    f"{self.network.weights} weights a network; narrow one of them, or use normal weights"
                )

    @cached_property
    def layers(self) -> list[Layer]:
        return self.network.layers(self.inputs.features)

    @cached_property
    def key(self) -> int:
        return stream_key(self.network, self.inputs, self.seed)

    @property
    def key_words(self) -> tuple[int, int]:
        return divmod(self.key, 2**32)

    @cached_property
    def norm_only(self) -> bool:
        """Whether a layer is known by its squared norm alone."""
        network = self.network
        gaussian = network.weights == "normal" and network.bias_law.name == "normal"
        return gaussian and network.nonlinearity.homogeneous and self.inputs.count == 1

    @cached_property
    def fuses_whole(self) -> bool:
        """Whether one CPU kernel can run all the layers."""
        network, widest = self.network, max(layer.fan_in for layer in self.layers)
        compiles = network.nonlinearity.homogeneous or network.nonlinearity.compiles
        fits = widest <= self.tile and not (self.norm_only and max(network.widths) > _WIDEST_BY_UNITS)
        return compiles and fits and self.inputs.count == 1 and network.weight_law.independent

    def runs_whole(self, device: str) -> bool:
        return self.fuses_whole and device == "cpu"

    @cached_property
    def moderate(self) -> bool:
        """Whether no parameter or input is so extreme that one layer could leave float32's range unseen."""
        network, rows = self.network, self.inputs.rows
        sizes = [network.weight_variance, network.bias_variance, *([] if rows is None else np.abs(rows).max(axis=1))]
        return all(1e-12 <= size <= 1e6 for size in sizes if size)

    @cached_property
    def drops_ties(self) -> bool:
        """Whether a sum can cancel exactly. A 1 × 1 orthogonal matrix is ±1 too."""
        weights, single = self.network.weight_law, any(layer.fan_in == layer.width == 1 for layer in self.layers)
        return weights.lattice or (single and self.network.bias_law.lattice and not weights.independent)

    @property
    def suits_float32(self) -> bool:
        """Whether to start in float32. Exact ties need float64 throughout."""
        return self.moderate and not self.drops_ties

    @cached_property
    def variables(self) -> tuple[str, ...]:
        law = self.network.weight_law
        optional = {
            "mixing_variance_se": not has_exact_mixing(self.network),
            "readout_variance": law.rotation_invariant,
            "readout_pair": not law.independent,
            "preactivation": self.by_layer,
        }
        return tuple(name for name in LONG_NAMES if optional.get(name, True))

    def shape(self, variable: str, count: int) -> tuple[int, ...]:
        return (count, self.inputs.count, *([self.network.depth] if variable == "preactivation" else []))

    @cached_property
    def tile(self) -> int:
        """The most units of a layer that exist at once."""
        return 64 * max(4, 256 // self.inputs.count)

    @cached_property
    def probe_units(self) -> int:
        """How many last-layer units estimate V: the network's own, and more while they cost little."""
        last = self.layers[-2]
        if has_exact_mixing(self.network):
            return last.width
        affordable = sum(layer.fan_in * layer.width for layer in self.layers) // (4 * last.fan_in)
        return max(last.width, 8 if self.network.nonlinearity.smooth else 64, min(64, affordable))

    def holds_whole(self, layer: Layer) -> bool:
        m = self.inputs.count
        return not self.network.weight_law.independent and m > 1 and max(layer.fan_in, layer.width) * m <= _HELD_VALUES

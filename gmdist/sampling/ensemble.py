"""A network with its inputs and seed: everything that fixes the draws, and what they cost. No torch here."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network import Layer, Network
from gmdist.network.inputs import Inputs
from gmdist.theory.mixing import has_exact_mixing

MIN_SAMPLES = 8  # for statistics
MAX_SAMPLES = 4 * 10**9  # a draw's index is one 32-bit word of its counter
MAX_SEED = 2**128
#: Of two adjacent layers with i.i.d. weights, one is held in memory, with at most this many values a network.
MAX_HELD = 2**22
#: An orthogonal layer is held whole, and not in tiles, up to this many values a network.
_HELD_VALUES = 2**19
#: Each divides the next, so that round counts waste nothing. The last is for GPUs.
BLOCK_SIZES = (16, 80, 400, 2000, 10_000, 50_000)

LONG_NAMES = {
    "output": "output of the network",
    "mixing_variance": "V: variance of the output, less its bias, if the last hidden layer were infinitely wide",
    "mixing_variance_se": "standard error of V, where it is estimated",
    "preactivation_variance": "q: variance of a last-hidden-layer pre-activation, given the layers before it",
    "readout_variance": "U: variance of the output, less its bias, given the last hidden layer",
    "readout_pair": "mean of Y₁² Y₂² given the last hidden layer, over U²",
    "preactivation": "pre-activation of one unit of each hidden layer",
}

# Rough nanoseconds on one core, for sizing blocks and tasks.
_NS_PER_WEIGHT = {
    "uniform": 0.17,
    "rademacher": 0.1,
    "laplace": 0.8,
    "truncated_normal": 1.6,
    "student_t": 2.2,
}
_NS_PER_NORMAL = 1.1
_NS_PER_PRODUCT = 0.04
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
        """64 bits that depend on the seed and on this cell's own parameters alone."""
        digest = hashlib.blake2b(digest_size=8)
        digest.update(json.dumps([self.seed, self.network.fields(), self.inputs.features], sort_keys=True).encode())
        digest.update(b"" if self.inputs.rows is None else self.inputs.rows.astype("<f8").tobytes())
        return int.from_bytes(digest.digest(), "little")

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

    def factors_first(self, layer: Layer) -> bool:
        """Whether a Gaussian layer is cheaper through a thin factor of its input than weight by weight."""
        m = self.inputs.count
        saved = (layer.fan_in - m) * layer.width * (_NS_PER_NORMAL + _NS_PER_PRODUCT * m)
        too_wide_to_hold = layer.fan_in > self.tile and layer.width > self.tile
        return too_wide_to_hold or saved > self._factor_ns(layer.fan_in)

    def _factor_ns(self, rows: int) -> float:
        m = self.inputs.count
        return 0 if m == 1 else rows * m * (1 + 0.1 * min(m, rows))

    @cached_property
    def seconds_per_network(self) -> float:
        """A rough cost on one core."""
        network, m = self.network, self.inputs.count
        if self.norm_only:
            return 60e-9 * len(self.layers)
        per_weight = _NS_PER_WEIGHT.get(network.weight_law.family, _NS_PER_NORMAL) + _NS_PER_PRODUCT * (m - 1)
        per_weight *= 0.35 if network.nonlinearity.one_sided and self.fuses_whole else 1
        per_unit = (0.3 if network.nonlinearity.sides else 1.0) + (not self.fuses_whole) * m
        total = 0.0
        for layer in self.layers:
            rows = layer.fan_in
            if not network.weight_law.independent:
                rows = min(rows, m)
                total += 2 * self._factor_ns(max(layer.fan_in, layer.width)) + 2 * rows * layer.fan_in
            elif network.weight_law.rotation_invariant and self.factors_first(layer):
                rows = min(rows, m)
                total += self._factor_ns(layer.fan_in)
            total += 6 * m + layer.width * (per_unit + rows * per_weight)
        return total * 1e-9

    def block(self, device: str) -> int:
        """How many networks are always drawn together. Fixed, so that no draw depends on the count."""
        in_cache = self.norm_only or self.runs_whole(device)
        widest = (
            1
            if in_cache
            else max(each.fan_in if self.holds_whole(each) else min(self.tile, each.fan_in) for each in self.layers)
        )
        values, seconds, most = (
            (2**19, (0.004 if in_cache else 0.01) + 0.0005 * len(self.layers), 10_000)
            if device == "cpu" or self.norm_only
            else (2**26, 20.0, BLOCK_SIZES[-1])
        )
        fitting = min(most, values / (widest * self.inputs.count), seconds / self.seconds_per_network)
        if not in_cache and any(layer.fan_in > self.tile and layer.width > self.tile for layer in self.layers):
            fitting = 0
        return max(size for size in BLOCK_SIZES if size <= max(fitting, BLOCK_SIZES[0]))

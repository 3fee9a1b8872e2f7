"""How one chain is drawn: by which fast path, and in which tiles. No torch here.

These choices decide which random numbers a network gets, so they belong to the stream version (`identity.py`).
"""

from dataclasses import dataclass
from functools import cached_property

from gmdist.errors import GmdistError
from gmdist.network import Affine, Chain, Ending
from gmdist.network.inputs import Inputs
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.probe import probe_units

#: Of two adjacent layers with i.i.d. weights, one is held in memory, with at most this many values a network.
MAX_HELD = 2**22
#: An orthogonal layer is held whole, and not in tiles, up to this many values a network.
_HELD_VALUES = 2**19
#: Up to this width, drawing each unit is quicker than a binomial and a χ².
_WIDEST_BY_UNITS = 32


@dataclass(frozen=True, eq=False)
class ChainPlan:
    ensemble: Ensemble

    def __post_init__(self) -> None:
        for layer in self.layers:
            held = layer.fan_in * self.inputs.count
            if not self.chain.weight_law.rotation_invariant and layer.width > self.tile and held > MAX_HELD:
                raise GmdistError(
                    f"widths: {layer.fan_in:,} units next to {layer.width:,} need {layer.fan_in * layer.width:.1e} "
                    f"{self.chain.weights} weights a network; narrow one of them, or use normal weights"
                )

    @property
    def chain(self) -> Chain:
        assert self.ensemble.network.chain is not None
        return self.ensemble.network.chain

    @property
    def inputs(self) -> Inputs:
        return self.ensemble.inputs

    @property
    def layers(self) -> list[Affine]:
        return self.ensemble.architecture.affines

    @property
    def ending(self) -> Ending:
        assert self.ensemble.architecture.ending is not None
        return self.ensemble.architecture.ending

    @cached_property
    def norm_only(self) -> bool:
        """Whether a layer is known by its squared norm alone."""
        chain = self.chain
        gaussian = chain.weights == "normal" and chain.bias_law.name == "normal"
        return gaussian and chain.nonlinearity.homogeneous and self.inputs.count == 1

    @cached_property
    def fuses_whole(self) -> bool:
        """Whether one CPU kernel can run all the layers."""
        chain, widest = self.chain, max(layer.fan_in for layer in self.layers)
        compiles = chain.nonlinearity.homogeneous or chain.nonlinearity.compiles
        fits = widest <= self.tile and not (self.norm_only and max(chain.widths) > _WIDEST_BY_UNITS)
        return compiles and fits and self.inputs.count == chain.outputs == 1 and chain.weight_law.independent

    def runs_whole(self, device: str) -> bool:
        return self.fuses_whole and device == "cpu"

    @cached_property
    def drops_ties(self) -> bool:
        """Whether a sum can cancel exactly. A 1 × 1 orthogonal matrix is ±1 too."""
        weights, single = self.chain.weight_law, any(layer.fan_in == layer.width == 1 for layer in self.layers)
        return weights.lattice or (single and self.chain.bias_law.lattice and not weights.independent)

    @property
    def suits_float32(self) -> bool:
        """Whether to start in float32. Exact ties need float64 throughout."""
        return self.ensemble.is_moderate and not self.drops_ties

    @cached_property
    def tile(self) -> int:
        """The most units of a layer that exist at once."""
        return 64 * max(4, 256 // self.inputs.count)

    @cached_property
    def probe_units(self) -> int:
        return probe_units(self.ensemble.architecture)

    def holds_whole(self, layer: Affine) -> bool:
        m = self.inputs.count
        return not self.chain.weight_law.independent and m > 1 and max(layer.fan_in, layer.width) * m <= _HELD_VALUES

"""The plainest network: dense layers that share their laws, with one activation between each two."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gmdist.network.activations import Activation, activation
from gmdist.network.parameters import LAW_FIELDS, Affine, ParameterLaws

#: Theory that needs a number for an infinite width gets this one. Its effects are far below float64's rounding.
_AS_GOOD_AS_INFINITE = 10**30


@dataclass(frozen=True, kw_only=True)
class Chain(ParameterLaws):
    """What the fused samplers and the exact theory read. `Network.chain` is one, or None."""

    #: Of the hidden layers.
    widths: tuple[Any, ...]
    activation: str
    outputs: int = 1

    @property
    def depth(self) -> int:
        """The number of hidden layers."""
        return len(self.widths)

    @property
    def nonlinearity(self) -> Activation:
        return activation(self.activation)

    @cached_property
    def laws(self) -> ParameterLaws:
        return ParameterLaws(*(getattr(self, field) for field in LAW_FIELDS))

    def affines(self, features: int) -> list[Affine]:
        """The depth + 1 affine maps, for inputs with this many features."""
        sizes = zip([features, *self.widths], [*self.widths, self.outputs], strict=True)
        return [Affine(fan_in, width, self.laws) for fan_in, width in sizes]

    def finite(self) -> Chain:
        """With a vast number in place of each infinite width."""
        return replace(self, widths=tuple(_AS_GOOD_AS_INFINITE if each == math.inf else each for each in self.widths))

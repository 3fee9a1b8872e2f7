"""An activation as a layer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from gmdist.network import activations
from gmdist.network.layers.base import Defaults, Layer, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from gmdist.network.limit import Limit, Wide
    from gmdist.network.run import Run


@dataclass(frozen=True)
class Activation(Layer):
    """φ(z), for each number alone. Among `layers`, a bare name or callable stands for this.

    Parameters
    ----------
    function : str or callable, optional
        Anything that `Network` takes as its `activation`, which is the default.

    Examples
    --------
    >>> from gmdist import layers
    >>> layers.Activation("Leaky ReLU(0.10)")
    Activation(function='leaky_relu(0.1)')
    """

    kind = "activation"
    has_a_limit = True

    function: Any = None

    def __post_init__(self) -> None:
        if self.function is not None:
            self._set(function=activations.activation_name(self.function))

    def resolved(self, defaults: Defaults) -> Self:
        return replace(self, function=self.function or defaults.activation)

    @property
    def first_activation(self) -> activations.Activation:
        return activations.activation(self.function)

    def tail_index(self, shape: Shape, index: float) -> float:
        growth = self.first_activation.growth
        return index / growth if growth else math.inf

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        return run.activate(self.first_activation, h, shape)

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        return wide.activate(self.first_activation, h)

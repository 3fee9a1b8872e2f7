"""The fully connected layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gmdist.network.layers.base import Shape, Weighted
from gmdist.network.parameters import Affine

if TYPE_CHECKING:
    from torch import Tensor

    from gmdist.network.limit import Limit, Wide
    from gmdist.network.run import Run


@dataclass(frozen=True)
class Dense(Weighted):
    """z = W h + b over the channels, with the same W and b at each position.

    Parameters
    ----------
    width : int, optional
        The number of units. By default it is the Network's `width`, or infinite; in the last layer it is `outputs`.
    weights, biases, weight_variance, bias_variance, bias_scaling : optional
        As for `Network`, whose values are the defaults.

    Examples
    --------
    >>> from gmdist import Network, layers
    >>> Network(layers=[layers.Dense(64, weights="uniform"), "relu", layers.Dense(10)]).outputs
    10
    """

    kind = "dense"
    growth = 1
    has_a_limit = True

    def output_shape(self, shape: Shape) -> Shape:
        return Shape(self.width, shape.positions)

    def affines(self, shape: Shape) -> list[Affine]:
        return [Affine(shape.channels, self.width, self.laws, shape.places)]

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        (affine,) = self.affines(shape)
        return run.affine(affine, h)

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        (affine,) = self.affines(shape)
        return wide.affine(affine, h)

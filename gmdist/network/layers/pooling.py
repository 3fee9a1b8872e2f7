"""Layers that merge positions, and have no parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gmdist.errors import whole_number
from gmdist.network.layers.base import Layer, Mismatch, Shape, mean_along, require_positions
from gmdist.network.layers.conv import MAX_SIZE

if TYPE_CHECKING:
    from torch import Tensor

    from gmdist.network.limit import Limit, Wide
    from gmdist.network.run import Run


@dataclass(frozen=True)
class AvgPool(Layer):
    """The mean over windows that do not overlap. A remainder at the end of an axis is dropped.

    Parameters
    ----------
    size : int
        The window's length along each axis.

    Examples
    --------
    >>> import numpy as np, gmdist
    >>> net = gmdist.Network(layers=[gmdist.layers.Conv(1), gmdist.layers.AvgPool(2)])
    >>> gmdist.sample(net, 10, inputs=np.ones((1, 1, 7))).sizes["unit"]
    3
    """

    kind = "avg_pool"
    growth = 1

    size: int = 2

    def __post_init__(self) -> None:
        self._set(size=whole_number("size", self.size, 1, MAX_SIZE))

    def output_shape(self, shape: Shape) -> Shape:
        require_positions(shape)
        if min(shape.positions) < self.size:
            least = Shape(shape.channels, (self.size,) * len(shape.positions))
            raise Mismatch(f"needs at least the shape {least}, but gets {shape}")
        return Shape(shape.channels, tuple(length // self.size for length in shape.positions))

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        for axis, length in enumerate(self.output_shape(shape).positions, start=3):
            windows = h.narrow(axis, 0, length * self.size).unflatten(axis, (length, self.size))
            h = run.cancelled(mean_along(windows, axis + 1).squeeze(axis + 1), h)
        return h

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        return wide.pool(h, (self.size,) * len(shape.positions))


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """The mean of each channel over all positions.

    Examples
    --------
    >>> import numpy as np, gmdist
    >>> net = gmdist.Network(layers=[gmdist.layers.Conv(4), gmdist.layers.GlobalAvgPool()])
    >>> gmdist.sample(net, 10, inputs=np.ones((1, 3, 5, 5))).sizes["unit"]
    4
    """

    kind = "global_avg_pool"
    growth = 1

    def output_shape(self, shape: Shape) -> Shape:
        require_positions(shape)
        return Shape(shape.channels)

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        return run.cancelled(mean_along(h.flatten(3), 3).squeeze(3), h)

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        return wide.pool(h, shape.positions)


@dataclass(frozen=True)
class Flatten(Layer):
    """Every channel at every position becomes a channel, in torch's order. A flat layer stays as it is.

    Examples
    --------
    >>> import numpy as np, gmdist
    >>> net = gmdist.Network(layers=[gmdist.layers.Conv(4), gmdist.layers.Flatten()])
    >>> gmdist.sample(net, 10, inputs=np.ones((1, 3, 5, 5))).sizes["unit"]
    100
    """

    kind = "flatten"
    growth = 1

    def output_shape(self, shape: Shape) -> Shape:
        return Shape(shape.size)

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        return h.flatten(2)

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        return wide.flatten(h)

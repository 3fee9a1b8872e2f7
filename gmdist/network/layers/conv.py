"""Convolution along one axis or two."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from gmdist.errors import whole_number
from gmdist.network.layers.base import Mismatch, Shape, Weighted, require_positions
from gmdist.network.names import parse_name
from gmdist.network.parameters import Affine, Window

if TYPE_CHECKING:
    from torch import Tensor

    from gmdist.network.limit import Limit, Wide
    from gmdist.network.run import Run

MAX_SIZE = 10_000
PADDINGS = ("same", "valid", "circular", "centred")


@dataclass(frozen=True)
class Conv(Weighted):
    """A convolution over the input's positions, which lie along one axis or two. Its fan-in is channels times taps.

    Parameters
    ----------
    width : int, optional
        The number of channels that it gives, with the same default as in `Dense`.
    size, stride : int
        The filter's length, and its step, along each axis.
    padding : {"same", "valid", "circular", "centred"}
        "same" adds zeros so that n positions give ⌈n / stride⌉, with any odd one at the end. "circular" adds as many
        positions, from the other side. "valid" adds none. "centred" adds `size // 2` zeros at each end, as torch's
        models do; it differs from "same" only with a stride or an even size.
    weights, biases, weight_variance, bias_variance, bias_scaling : optional
        As for `Network`. Orthogonal weights are one matrix of width × fan-in, as in `torch.nn.init.orthogonal_`.

    Examples
    --------
    >>> import numpy as np, gmdist
    >>> net = gmdist.Network(layers=[gmdist.layers.Conv(8, size=3, stride=2), "relu", "flatten", "dense"])
    >>> gmdist.sample(net, 100, inputs=np.ones((2, 3, 8, 8))).output.shape
    (100, 2)
    """

    kind = "conv"
    growth = 1

    _: KW_ONLY
    size: int = 3
    stride: int = 1
    padding: str = "same"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            size=whole_number("size", self.size, 1, MAX_SIZE),
            stride=whole_number("stride", self.stride, 1, MAX_SIZE),
            padding=parse_name("padding", self.padding, PADDINGS)[0],
        )

    def margins(self, length: int) -> tuple[int, int]:
        """How many positions are added before and after an axis."""
        if self.padding == "valid":
            return 0, 0
        if self.padding == "centred":
            return self.size // 2, self.size // 2
        total = max((math.ceil(length / self.stride) - 1) * self.stride + self.size - length, 0)
        return total // 2, total - total // 2

    def output_shape(self, shape: Shape) -> Shape:
        require_positions(shape)
        padded = [length + sum(self.margins(length)) for length in shape.positions]
        if min(padded) < self.size:
            least = Shape(shape.channels, (self.size,) * len(padded))
            raise Mismatch(f"needs at least the shape {least} without padding, but gets {shape}")
        return Shape(self.width, tuple((length - self.size) // self.stride + 1 for length in padded))

    def affines(self, shape: Shape) -> list[Affine]:
        taps = self.size ** len(shape.positions)
        return [Affine(shape.channels * taps, self.width, self.laws, self.output_shape(shape).places)]

    def values_held(self, shape: Shape) -> float:
        (affine,) = self.affines(shape)
        copies_windows = not affine.laws.weight_law.independent  # a rotation needs them all at once
        return max(affine.fan_in if copies_windows else 0, affine.width) * affine.uses

    def window(self, shape: Shape) -> Window:
        margins = tuple(self.margins(length) for length in shape.positions)
        return Window(self.size, self.stride, margins, self.padding == "circular")

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        (affine,) = self.affines(shape)
        return run.convolve(affine, h, self.window(shape))

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        (affine,) = self.affines(shape)
        return wide.convolve(affine, h, self.window(shape))

"""A forward pass that remembers what the backward pass needs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gmdist.network import Activation, Affine, Shape
from gmdist.network.parameters import Window
from gmdist.sampling.methods.general.run import SampledRun
from gmdist.sampling.methods.random_map import RandomMap


class TapedMap(NamedTuple):
    """One affine map. Its weights are not held, since `draw` can make them again."""

    draw: RandomMap
    h: Tensor
    #: If the backend read the windows of `h` itself.
    window: Window | None
    z: Tensor
    #: At how many columns `Backend.multiply` made the weights; None if `convolve` did, which has another order.
    multiplied: int | None


class TapedRun(SampledRun):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_chain = self._ensemble.is_a_finite_chain
        self.x: Tensor
        #: In the order of the network's maps.
        self.maps: list[TapedMap] = []
        #: What entered and left each activation of finite width, with ties and twins exact.
        self.activations: list[tuple[Tensor, Tensor]] = []

    def inputs(self, dtype: torch.dtype) -> Tensor:
        self.x = super().inputs(dtype)
        return self.x

    def affine(self, affine: Affine, h: Tensor) -> Tensor:
        draw = self._random_map(affine, h.dtype)
        z = super().affine(affine, h)
        columns = len(h) * affine.uses
        self.maps.append(TapedMap(draw, h, None, z, columns if columns == 1 or self._is_chain else None))
        return z

    def _independent(self, draw: RandomMap, x: Tensor) -> Tensor:
        """Other networks draw just what `SampledRun` does. A chain cannot anyway, so it takes the quicker kernel."""
        return draw.whole(x) if self._is_chain else draw.in_one_tile(x)

    def convolve(self, affine: Affine, h: Tensor, window: Window) -> Tensor:
        draw = self._random_map(affine, h.dtype)
        z = super().convolve(affine, h, window)
        if len(self.maps) < self.maps_drawn:  # it did not go through `affine`
            self.maps.append(TapedMap(draw, h, window, z, None))
        return z

    def activate(self, activation: Activation, z: Tensor, shape: Shape) -> Tensor:
        h = super().activate(activation, z, shape)
        if shape.channels != math.inf:
            self.activations.append((z, h))
        return h

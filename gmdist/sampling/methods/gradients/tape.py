"""A forward pass that remembers what the backward pass needs. It draws just what `SampledRun` does."""

from typing import Any, NamedTuple

from torch import Tensor

from gmdist.network import Activation, Affine, Shape
from gmdist.network.parameters import Window
from gmdist.network.run import windows
from gmdist.sampling.methods.general.run import SampledRun
from gmdist.sampling.methods.random_map import RandomMap


class TapedMap(NamedTuple):
    """One affine map. Its weights are not held, since `draw` can make them again."""

    draw: RandomMap
    h: Tensor
    #: If the backend read the windows of `h` itself.
    window: Window | None
    z: Tensor

    def read(self) -> Tensor:
        """What the weights multiplied, over (input, network, fan-in, *positions)."""
        return self.h if self.window is None else windows(self.h, self.window)


class TapedRun(SampledRun):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: In the order of the network's maps.
        self.maps: list[TapedMap] = []
        #: What entered each activation of finite width, with its ties and twins exact.
        self.preactivations: list[Tensor] = []

    def affine(self, affine: Affine, h: Tensor) -> Tensor:
        draw = self._random_map(affine, h.dtype)
        z = super().affine(affine, h)
        self.maps.append(TapedMap(draw, h, None, z))
        return z

    def convolve(self, affine: Affine, h: Tensor, window: Window) -> Tensor:
        draw = self._random_map(affine, h.dtype)
        z = super().convolve(affine, h, window)
        if len(self.maps) < self.maps_drawn:  # it did not go through `affine`
            self.maps.append(TapedMap(draw, h, window, z))
        return z

    def activate(self, activation: Activation, z: Tensor, shape: Shape) -> Tensor:
        if shape.channels == z.shape[2]:
            self.preactivations.append(z)
        return super().activate(activation, z, shape)

"""The forward pass through any layers. The sampler and the trainer each say only where the weights come from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from gmdist.network.activations import Activation
    from gmdist.network.layers.base import Shape
    from gmdist.network.layers.sequence import Step
    from gmdist.network.parameters import Affine

#: For each axis of positions, how many zeros are added before it and after it.
Margins = Sequence[tuple[int, int]]


class Run:
    """One pass of some networks over some inputs. Tensors are (input, network, channel, *positions).

    Each call of `affine` or `convolve` is a new map, with parameters of its own.
    """

    def through(self, steps: Iterable[Step], h: Tensor) -> Tensor:
        for step in steps:
            h = self.step(step, h)
        return h

    def step(self, step: Step, h: Tensor) -> Tensor:
        return step.layer.forward(h, step.shape, self)

    def affine(self, affine: Affine, h: Tensor) -> Tensor:
        """W h + b over the channels, at each position."""
        raise NotImplementedError

    def convolve(self, affine: Affine, h: Tensor, size: int, stride: int, margins: Margins) -> Tensor:
        """W h + b over each window of positions."""
        return self.affine(affine, windows(h, size, stride, margins))

    def activate(self, activation: Activation, z: Tensor, shape: Shape) -> Tensor:
        return activation.function(z)


def padded(h: Tensor, margins: Margins) -> Tensor:
    last_axis_first = [count for pair in reversed(margins) for count in pair]
    return functional.pad(h, last_axis_first) if any(last_axis_first) else h


def windows(h: Tensor, size: int, stride: int, margins: Margins) -> Tensor:
    """Each window as one position, whose channels run over (*taps, channel)."""
    axes, h = len(margins), padded(h, margins)
    for axis in range(3, 3 + axes):
        h = h.unfold(axis, size, stride)  # which puts the taps last
    return h.movedim(2, -1).flatten(2 + axes).movedim(-1, 2)


def grouped_convolution(h: Tensor, weights: Tensor, biases: Tensor | None, stride: int, margins: Margins) -> Tensor:
    """Each network's filters on its own channels. `weights` is over (network, unit, *taps, channel)."""
    networks, is_shared = len(weights), h.stride(1) == 0  # as the inputs are, which need no copy for each network
    images, groups = (h[:, 0], 1) if is_shared else (h.flatten(1, 2), networks)
    if any(before != after for before, after in margins):  # torch pads both ends alike
        images, margins = padded(images, margins), [(0, 0)] * len(margins)
    convolve = functional.conv1d if len(margins) == 1 else functional.conv2d
    filters, padding = weights.flatten(0, 1).movedim(-1, 1), [before for before, _ in margins]
    z = convolve(images, filters, None if biases is None else biases.flatten(), stride, padding, groups=groups)
    return z.unflatten(1, (networks, -1))

"""The forward pass through any layers. The sampler and the trainer each say only where the weights come from."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from gmdist.network.activations import Activation
    from gmdist.network.layers.base import Shape
    from gmdist.network.layers.sequence import Step
    from gmdist.network.parameters import Affine, Window


class Run:
    """One pass of some networks over some inputs. Tensors are (input, network, channel, *positions).

    Each call of `affine` or `convolve` is a new map, with parameters of its own.
    """

    def through(self, steps: Iterable[Step], h: Tensor) -> Tensor:
        for step in steps:
            h = self.step(step, h)
        return h

    def step(self, step: Step, h: Tensor) -> Tensor:
        result, declared = step.layer.forward(h, step.shape, self), step.output_shape
        if declared.channels != math.inf and result.shape != (*h.shape[:2], declared.channels, *declared.positions):
            raise TypeError(f"{step.layer.kind} gave the shape {tuple(result.shape[2:])}, but declared {declared}")
        return result

    def affine(self, affine: Affine, h: Tensor) -> Tensor:
        """W h + b over the channels, at each position."""
        raise NotImplementedError

    def convolve(self, affine: Affine, h: Tensor, window: Window) -> Tensor:
        """W h + b over each window of positions."""
        return self.affine(affine, windows(h, window))

    def activate(self, activation: Activation, z: Tensor, shape: Shape) -> Tensor:
        return activation.function(z)

    def cancelled(self, sums: Tensor, terms: Tensor) -> Tensor:
        """`sums` of values like `terms`. A sampler makes those exactly zero that only rounding keeps from it."""
        return sums

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return attention(queries, keys, values, scale=scale)


def attention(queries: Tensor, keys: Tensor, values: Tensor, *, scale: float) -> Tensor:
    """The values, averaged by softmax(scale · query·key). All are over (input, network, head, channel, position)."""
    q, k, v = (each.mT.flatten(0, 1).contiguous() for each in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v, scale=scale).unflatten(0, values.shape[:2]).mT


def padded(h: Tensor, window: Window) -> Tensor:
    """Along its last axes."""
    if not window.wraps:
        return functional.pad(h, [count for pair in reversed(window.margins) for count in pair])
    for axis, (before, after) in enumerate(window.margins, start=-len(window.margins)):
        length = h.shape[axis]  # which may be less than a margin
        h = h.index_select(axis, torch.arange(-before, length + after, device=h.device) % length)
    return h


def windows(h: Tensor, window: Window) -> Tensor:
    """Each window as one position, whose channels run over (*taps, channel)."""
    axes, h = len(window.margins), padded(h, window)
    for axis in range(3, 3 + axes):
        h = h.unfold(axis, window.size, window.stride)  # which puts the taps last
    return h.movedim(2, -1).flatten(2 + axes).movedim(-1, 2)

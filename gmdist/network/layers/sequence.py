"""Layers one after another: the shape that enters and leaves each."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gmdist.network.layers.base import Layer, Mismatch, Shape
from gmdist.network.parameters import Affine

#: With every repeat counted.
MAX_LAYERS = 100_000


class Step(NamedTuple):
    """A layer in its place. A repeated block is one step each time."""

    layer: Layer
    #: Its index among the layers as they were written.
    place: int
    shape: Shape
    output_shape: Shape
    affines: list[Affine]


def steps_through(layers: Sequence[Layer], shape: Shape, field: str = "layers") -> list[Step]:
    """Raises Mismatch, with the place of the first layer that does not fit, such as `layers[2].branch[0]`."""
    steps = []
    for place, written in enumerate(layers):
        for layer in written.unrolled():
            try:
                output_shape, affines = _fitted(layer, shape)
            except Mismatch as error:
                raise error.placed(field, place, layer) from None
            steps.append(Step(layer, place, shape, output_shape, affines))
            shape = output_shape
    return steps


def tail_indices(steps: Sequence[Step], index: float) -> list[float]:
    """After each step, the order below which the values surely have moments, given that before the first."""
    indices = []
    for step in steps:
        index = step.layer.tail_index(step.shape, index)
        indices.append(index)
    return indices


@lru_cache(maxsize=1024)  # a repeated block, and each block of networks, asks the same again
def _fitted(layer: Layer, shape: Shape) -> tuple[Shape, list[Affine]]:
    return layer.output_shape(shape), layer.affines(shape)

"""How a finite network meets a sweep's data: as images or as flat rows, and with one output for each target."""

from gmdist.errors import GmdistError
from gmdist.inference.finite_network import architecture_for
from gmdist.io.datasets import IMAGE_SHAPES
from gmdist.network import Architecture, Network, Shape
from gmdist.network.layers.base import Layer, Mismatch


def architecture_on(network: Network, data: str, features: int, targets: int) -> Architecture:
    """`data` is the name of a set of images, or a file."""
    if network.outputs not in (None, 1, targets):
        raise GmdistError(f"outputs: the network has {network.outputs}, but the data need {targets}; leave it out")
    layer = None if network.chain else next(filter(_needs_positions, network.all_layers), None)
    if layer is None:
        return architecture_for(network, (features,), targets)
    if data not in IMAGE_SHAPES:
        raise GmdistError(
            f"layers: {layer.kind} needs images, but a file gives flat rows of {features:,} features; "
            f"use dense layers, or one of {', '.join(IMAGE_SHAPES)}"
        )
    return architecture_for(network, IMAGE_SHAPES[data], targets)


def _needs_positions(layer: Layer) -> bool:
    """A block leaves the answer to the layers inside it."""
    if list(layer.with_inner_layers()) != [layer]:
        return False
    try:
        layer.output_shape(Shape(1))
    except Mismatch:
        return True
    return False

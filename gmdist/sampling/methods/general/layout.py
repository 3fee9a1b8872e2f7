"""Between the layers' tensors, over (input, network, channel, *positions), and the backends', with networks last.

A backend's result keeps its order in memory, and torch's elementwise operations keep it too. So between two of
a backend's kernels, these copy nothing.
"""

from torch import Tensor


def networks_last(h: Tensor) -> Tensor:
    """Over (channel, *positions, input, network)."""
    return h.movedim((0, 1), (-2, -1))


def as_columns(h: Tensor) -> Tensor:
    """Over (channel, column, network), where a column is one position of one input."""
    return networks_last(h).flatten(1, -2).contiguous()


def as_units(h: Tensor) -> Tensor:
    """Over (unit, input, network), where a unit is one channel at one position."""
    return networks_last(h).flatten(0, -3).contiguous()


def as_layer(values: Tensor, inputs: int, positions: tuple[int, ...]) -> Tensor:
    """The reverse of any of these."""
    return values.reshape(-1, *positions, inputs, values.shape[-1]).movedim((-2, -1), (0, 1))


def like(h: Tensor, values: Tensor) -> Tensor:
    """`as_layer`, with the inputs and the positions of `h`."""
    return as_layer(values, len(h), h.shape[3:])


def is_shared(h: Tensor) -> bool:
    """Whether every network has the same values, as at the input. Work on them is then done once."""
    return h.stride(1) == 0

"""Between the layers' tensors, over (input, network, channel, *positions), and the backends', with networks last."""

from torch import Tensor


def as_columns(h: Tensor) -> Tensor:
    """Over (channel, column, network), where a column is one position of one input."""
    return h.movedim((2, 1), (0, -1)).flatten(1, -2).contiguous()


def from_columns(z: Tensor, like: Tensor) -> Tensor:
    """The reverse, with the inputs and positions of `like`. Nothing is copied, so the next layer's way back is free."""
    return z.unflatten(1, (len(like), *like.shape[3:])).movedim((0, -1), (2, 1))


def as_units(h: Tensor) -> Tensor:
    """Over (unit, input, network), where a unit is one channel at one position."""
    return h.movedim((0, 1), (-2, -1)).flatten(0, -3).contiguous()


def from_units(values: Tensor, like: Tensor) -> Tensor:
    return values.unflatten(0, like.shape[2:]).movedim((-2, -1), (0, 1))


def is_shared(h: Tensor) -> bool:
    """Whether every network has the same values, as at the input. Work on them is then done once."""
    return h.stride(1) == 0

"""A layer's values in one network, reduced to a few numbers. Those of many networks give the pooled statistics."""

import torch
from torch import Tensor


def pooled_moments(values: Tensor) -> Tensor:
    """A scale; the mean and the central moments 2 to 4 of all the values, in units of it; and the share of dead units.

    The first axis is the inputs', and each entry along the others is a unit. One is dead if it is always zero.
    """
    values = _widened(torch.cat(values.unbind()) if values.is_nested else values)
    peaks = values.abs().amax(0)
    scale = _scale(peaks)
    scaled = values / scale
    mean = scaled.mean()
    centred = scaled.sub_(mean)
    squares = centred * centred
    central = squares.mean(), centred.mul_(squares).mean(), squares.mul_(squares).mean()  # in place, so in this order
    return torch.stack([scale, mean, *central, peaks.logical_not().mean(dtype=values.dtype)])


def root_mean_square(values: Tensor) -> Tensor:
    sizes = _widened(values).abs()
    scale = _scale(sizes)
    scaled = sizes.div_(scale)
    return scaled.mul_(scaled).mean().sqrt() * scale


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _scale(sizes: Tensor) -> Tensor:
    """In units of the largest, no power overflows."""
    return sizes.amax().clamp_min(torch.finfo(sizes.dtype).tiny)

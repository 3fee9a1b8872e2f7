"""A layer's values in one network, reduced to a few numbers. Those of many networks give the pooled statistics."""

import torch
from torch import Tensor

#: These end the names of a layer's observables.
MOMENTS, GRADIENT = ":moments", ":gradient"


def pooled_moments(values: Tensor) -> Tensor:
    """Mean, standard deviation, skewness and kurtosis of all the values, and the share of units that are always zero.

    The first axis is the inputs', and each entry along the others is a unit.
    """
    values = _widened(values.to_padded_tensor(0.0) if values.is_nested else values)
    peaks = torch.atleast_1d(values).abs().amax(0)
    scale = _or_one(peaks.amax())  # so that no power overflows
    scaled = values / scale
    mean = scaled.mean()
    centred = scaled - mean
    squares = centred * centred
    variance = squares.mean()
    skewness = (squares * centred).mean() / _or_one(variance) ** 1.5
    kurtosis = (squares * squares).mean() / _or_one(variance) ** 2
    dead = (peaks == 0).to(values.dtype).mean()
    return torch.stack([mean * scale, variance.sqrt() * scale, skewness, kurtosis, dead])


def root_mean_square(values: Tensor) -> Tensor:
    values = _widened(values)
    scale = _or_one(values.abs().amax())
    return (values / scale).square().mean().sqrt() * scale


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _or_one(size: Tensor) -> Tensor:
    return size + (size == 0)

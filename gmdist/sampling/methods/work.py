"""A count of work, whose unit is roughly a nanosecond. It decides the size of a block, and a Gaussian layer's way.

Both decide which random numbers a network gets, so these constants belong to the stream version (`identity.py`).
To make an estimate of time more accurate, change `cost.py`.
"""

import math

from gmdist.network import Affine, Law
from gmdist.sampling.ensemble import Ensemble

#: Each divides the next, so that round counts waste nothing. The last is for other devices than the CPU.
BLOCK_SIZES = (16, 80, 400, 2000, 10_000, 50_000)

_PER_WEIGHT = {"uniform": 0.17, "rademacher": 0.1, "laplace": 0.8, "truncated_normal": 1.6, "student_t": 2.2}
_PER_NORMAL = 1.1
PER_PRODUCT = 0.04
_PER_KERNEL_ENTRY = 10
#: The most entries of kernels and NTKs that a block of more than 16 networks holds.
_MOST_KERNEL_ENTRIES = 2**24


def block_size_within(networks: float) -> int:
    """The largest size that is no more than this, or the least one."""
    return max(size for size in BLOCK_SIZES if size <= max(networks, BLOCK_SIZES[0]))


def per_weight(law: Law) -> float:
    return _PER_WEIGHT.get(law.family, _PER_NORMAL)


def of_factor(rows: int, columns: int) -> float:
    """Of the thin triangular factor of a matrix."""
    return 0 if columns == 1 else rows * columns * (1 + 0.1 * min(columns, rows))


def factor_pays(affine: Affine, columns: int) -> bool:
    """Whether a Gaussian layer is quicker through a thin factor of its input than weight by weight."""
    saved = (affine.fan_in - columns) * affine.width * (_PER_NORMAL + PER_PRODUCT * columns)
    return saved > of_factor(affine.fan_in, columns)


def of_kernels(ensemble: Ensemble) -> float:
    """Of the Gram matrices of the layers whose kernels are kept."""
    steps, inputs = ensemble.architecture.steps, ensemble.inputs.count
    sizes = (steps[index].shape.size for index in ensemble.kernel_steps)
    return inputs**2 * sum(
        2 * PER_PRODUCT * (inputs if size == math.inf else size) + _PER_KERNEL_ENTRY for size in sizes
    )


def most_networks_with_kernels(ensemble: Ensemble) -> float:
    """In a block. A smaller one keeps its streams at several inputs, so only its choice of precision may differ."""
    matrices, inputs = len(ensemble.kernel_steps) + ("ntk" in ensemble.keep), ensemble.inputs.count
    return _MOST_KERNEL_ENTRIES / (matrices * inputs**2) if matrices and inputs > 1 else math.inf


def ntk_products(affine: Affine, inputs: int, outputs: int) -> tuple[float, float]:
    """What a map's share of the NTK takes: from each input's own gradient, and from all pairs of positions."""
    by_gradients = outputs * inputs * affine.width * affine.fan_in * (affine.uses + inputs)
    return by_gradients, (inputs * affine.uses) ** 2 * (affine.fan_in + outputs * affine.width)

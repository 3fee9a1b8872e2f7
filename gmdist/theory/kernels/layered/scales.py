"""What each operation needs of each input alone. `measure.py` finds it.

Kernels are carried in units of their own: K(x, x′) / (unit(x) · unit(x′)), where an input's unit after each operation
is near the largest standard deviation among its positions. So float32 holds any depth.

| Operation | Its scales, after the axis of inputs | Meaning |
|---|---|---|
| Gram | height, width, channel | The inputs, so scaled that a plain sum of products is K |
| Linear | 3 | Factors of the weight, the bias and the bias's gain. Two inputs' factors multiply |
| Add | 2 | Factors of the two weights |
| Normalise | position | The factor of each position |
| Activate | 2 + position | The units before and after it, then each position's variance in the units before |
| Attend | position, position | The attention matrix |
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.network.derivative import derivative
from gmdist.theory.kernels.correlation import mean_square
from gmdist.theory.kernels.layered.program import Add, Attend, Gram, Linear, Operation

#: A derivative at a variance of zero is taken at this one, as the limit of small inputs.
LEAST_VARIANCE = 1e-100


@dataclass(frozen=True)
class Scales:
    #: By the index of the operation.
    of: dict[int, Tensor]
    #: Over (output, input).
    units: Tensor
    #: A whole number for each input, the same for equal inputs only.
    names: Tensor

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, inputs: slice | Tensor) -> "Scales":
        if isinstance(inputs, slice) and len(range(len(self))[inputs]) == len(self):
            return self
        of = {index: each[inputs] for index, each in self.of.items()}
        return Scales(of, self.units[:, inputs], self.names[inputs])


def count_scales(operation: Operation) -> int:
    """How many numbers an input has for it, or a few more."""
    if isinstance(operation, Gram):
        return operation.places * operation.channels
    if isinstance(operation, Attend):
        return operation.places**2
    return 3 if isinstance(operation, Linear | Add) else 2 + operation.places


class ActivationScales:
    """What follows from an Activate's scales. Each is over (input, position)."""

    def __init__(self, activation: Activation, scales: Tensor) -> None:
        self._activation, self._scales = activation, scales
        self._unit, self._new_unit, self.shares = scales[:, :1], scales[:, 1:2], scales[:, 2:]

    def at_first_position(self) -> "ActivationScales":
        return ActivationScales(self._activation, self._scales[:, :3])

    @cached_property
    def variance(self) -> Tensor:
        return self.shares * self._unit.square()

    @property
    def inverse(self) -> Tensor:
        """What makes the kernel a correlation; 0 where there is no variance."""
        return self.shares.rsqrt().nan_to_num_(posinf=0)

    @property
    def size(self) -> Tensor:
        """The root mean square of φ, in the new units."""
        return power(self._activation, self.variance).sqrt_().div_(self._new_unit)

    @property
    def slope(self) -> Tensor:
        """That of φ′, with the change of units."""
        if (slopes := derivative(self._activation)) is None:
            return torch.zeros_like(self.shares)
        return power(slopes, self.variance.clamp(min=LEAST_VARIANCE)).sqrt_().mul_(self._unit / self._new_unit)


def power(activation: Activation, variances: Tensor) -> Tensor:
    """E φ(z)²."""
    if activation.homogeneous:
        return variances * activation.side_moment(2)
    on_host = variances.nan_to_num().cpu().numpy().ravel()  # a variance out of range is reported where it arises
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(mean_square(activation, on_host)).view(variances.shape).to(variances.device)

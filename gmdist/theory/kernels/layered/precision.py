"""When a kernel that was asked for in float32 must be computed in float64."""

import math

import torch
from torch import Tensor

from gmdist.errors import GmdistError
from gmdist.network import Activation
from gmdist.network.derivative import derivative
from gmdist.theory.kernels.layered.demand import frames_between_inputs
from gmdist.theory.kernels.layered.program import Activate, Add, Linear, Program
from gmdist.theory.kernels.layered.scales import LEAST_VARIANCE, ActivationScales, Scales, power

#: If a pool cancels all but this share of a variance, float32 would lose too many digits.
_LEAST_SHARE = 3e-3
#: And so it would if the layers multiplied the rounding of a correlation near 1 by more than this.
_MOST_GAIN = 30.0


def float32_will_do(program: Program, scales: Scales) -> bool:
    #: After each operation, for each input: by how much the layers so far multiply an error in 1 − correlation.
    gains: dict[int, Tensor] = {}
    for index in frames_between_inputs(program):
        operation, own = program.operations[index], scales.of[index]
        before = [gains[source] for source in operation.sources]
        if isinstance(operation, Activate):
            activation = ActivationScales(operation.activation, own)
            largest = activation.shares.amax(1)
            if ((largest > 0) & (largest < _LEAST_SHARE)).any():
                return False
            gain = before[0] * _gain(operation.activation, activation.variance.amax(1))
        elif isinstance(operation, Linear):  # a bias damps it
            gain = before[0] * own[:, 0].square() * operation.taps
        elif isinstance(operation, Add):
            gain = before[0] * own[:, 0].square() + before[1] * own[:, 1].square()
        else:
            gain = before[0] if before else torch.ones(len(scales))
        gains[index] = gain.clamp(min=1)  # each layer rounds afresh
        if gains[index].max() > _MOST_GAIN:
            return False
    return True


def _gain(activation: Activation, variances: Tensor) -> Tensor | float:
    """The slope of the correlation after φ at a correlation of 1: q E φ′² / E φ² (arXiv:1606.05340)."""
    if activation.homogeneous:
        return 1.0
    try:
        slopes = derivative(activation)
    except GmdistError:  # its slope is infinite somewhere
        return math.inf
    if slopes is None or activation.jumps:
        return math.inf
    variances = variances.clamp(min=LEAST_VARIANCE)
    return (variances * power(slopes, variances) / power(activation, variances)).nan_to_num(0)

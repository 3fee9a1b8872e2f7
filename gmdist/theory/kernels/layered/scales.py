"""What each operation needs of each input alone, found by a pass of each input against itself.

Kernels are carried in units of their own: K(x, x′) / (unit(x) · unit(x′)), where an input's unit after each operation
is near the largest standard deviation among its positions. So float32 holds any depth.

| Operation | Its scales, after the axis of inputs | Meaning |
|---|---|---|
| Gram | height, width, channel | The inputs, so scaled that a plain sum of products is K |
| Linear | 3 | Factors of the weight, the bias and the bias's gain. Two inputs' factors multiply |
| Add | 2 | Factors of the two weights |
| Normalise | height, width, 1 | The factor of each position |
| Activate | height, width, 4 | The true variance; what makes K a correlation; the root mean squares of φ and of φ′ |
| Attend | position, position | The attention matrix |
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gmdist.errors import GmdistError
from gmdist.network import Activation
from gmdist.network.derivative import derivative
from gmdist.network.run import Run
from gmdist.theory.kernels.correlation import mean_square
from gmdist.theory.kernels.layered.demand import entries, frames_between_inputs, frames_within_an_input, own_frame
from gmdist.theory.kernels.layered.in_torch import LEAST_VARIANCE, TorchPass, as_matrices
from gmdist.theory.kernels.layered.program import Activate, Add, Attend, Gram, Linear, Normalise, Operation, Program

#: The entries of one value in a batch of inputs. The CPU's should stay in its cache.
_BATCH_ON_CPU, _BATCH_ON_CARD = 2**17, 2**23
#: A variance below this has lost digits. Inputs that are not zero are given at least the second.
_LEAST_TRUSTED, _LEAST_OF_INPUTS = 1e-300, 1e-305


@dataclass(frozen=True)
class Scales:
    #: By the index of the operation.
    of: dict[int, Tensor]
    #: Over (output, input).
    units: Tensor

    def __len__(self) -> int:
        return self.units.shape[1]

    def __getitem__(self, inputs: slice | Tensor) -> "Scales":
        if isinstance(inputs, slice) and len(range(len(self))[inputs]) == len(self):
            return self
        return Scales({index: each[inputs] for index, each in self.of.items()}, self.units[:, inputs])


def count_scales(operation: Operation) -> int:
    """How many numbers an input has for it, or a few more."""
    if isinstance(operation, Gram):
        return operation.places * operation.channels
    if isinstance(operation, Attend):
        return operation.places**2
    return 4 * operation.places if isinstance(operation, Activate | Normalise) else 3


def measure(program: Program, x: np.ndarray, device: str) -> Scales:
    largest = max(map(entries, frames_within_an_input(program).values()), default=1)
    at_once = max(1, (_BATCH_ON_CPU if device == "cpu" else _BATCH_ON_CARD) // largest)
    whole: dict[int, Tensor] = {}
    units = torch.empty(len(program.outputs), len(x), dtype=torch.float64, device=device)
    for start in range(0, len(x), at_once):
        inputs = slice(start, start + at_once)
        part = _measure_batch(program, torch.tensor(x[inputs], device=device))
        if len(part) == len(x):
            return part
        whole = whole or {index: each.new_empty(len(x), *each.shape[1:]) for index, each in part.of.items()}
        for index, each in part.of.items():
            whole[index][inputs] = each
        units[:, inputs] = part.units
    return Scales(whole, units)


def _measure_batch(program: Program, x: Tensor) -> Scales:
    scales: dict[int, Tensor] = {}
    #: About the largest variance among an input's positions, after each operation.
    peaks: dict[int, Tensor] = {}
    own_pass = TorchPass(program, frames_within_an_input(program), 1, scales, scales, paired=True)
    for index in frames_between_inputs(program):
        operation = program.operations[index]
        before = [peaks[source] for source in operation.sources]
        if isinstance(operation, Gram):
            scales[index], peaks[index] = _of_gram(operation, x)
        elif isinstance(operation, Linear | Add):
            scales[index], peaks[index] = _of_sum(operation, before)
        else:
            frame = own_frame(operation)
            assert frame is not None
            own = own_pass.read(operation.sources[0], frame)
            scales[index], peaks[index] = _of_nonlinear(operation, own, before[0], program.kinds)
        own_pass.step(index)
    _require_range([peak for index, peak in peaks.items() if not isinstance(program.operations[index], Gram)])
    return Scales(scales, torch.stack([_unit(peaks[index]) for index in program.outputs]))


def _unit(peak: Tensor) -> Tensor:
    return torch.where(peak > 0, peak.sqrt(), 1.0)


def _require_range(peaks: list[Tensor]) -> None:
    every = torch.stack(peaks)
    if (~every.isfinite() | ((every > 0) & (every < _LEAST_TRUSTED))).any():
        raise GmdistError(
            "network: the variance leaves float64's range; "
            "rescale the inputs, lower the depth, or move weight_variance towards its critical value"
        )


def _of_gram(operation: Gram, x: Tensor) -> tuple[Tensor, Tensor]:
    x = Run().through(operation.before, x[:, None]).reshape(len(x), operation.channels, *operation.lengths)
    x = x.permute(0, 2, 3, 1).contiguous()
    peak = x.square().mean(3).amax((1, 2))
    peak = torch.where(x.flatten(1).any(1), peak.clamp(min=_LEAST_OF_INPUTS), 0.0)
    return x / (_unit(peak) * operation.channels**0.5)[:, None, None, None], peak


def _of_sum(operation: Linear | Add, before: list[Tensor]) -> tuple[Tensor, Tensor]:
    if isinstance(operation, Add):
        peak = operation.weights[0] * before[0] + operation.weights[1] * before[1]
        factors = [weight**0.5 * _unit(each) for weight, each in zip(operation.weights, before, strict=True)]
    else:
        peak = operation.weight * before[0] + operation.bias
        weight = (operation.weight / operation.taps) ** 0.5 * _unit(before[0])
        factors = [weight, *(torch.full_like(peak, each**0.5) for each in (operation.bias, operation.bias_gain))]
    return torch.stack(factors, 1) / _unit(peak)[:, None], peak


def _of_nonlinear(operation: Operation, own: Tensor, before: Tensor, kinds: int) -> tuple[Tensor, Tensor]:
    """`own` is the source's kernel between each input and itself, at the operation's `own_frame`."""
    if isinstance(operation, Attend):
        covariances = as_matrices(own, operation.lengths)[0, :, 0] * before[:, None, None]
        return (operation.scale * covariances).softmax(2), before
    # Over (input, height, width). A pool can cancel, and then rounding could leave a variance below zero.
    shares, unit = own[:, :, 0, :, 0].permute(2, 0, 1).clamp(min=0), _unit(before)[:, None, None]
    variances = shares * before[:, None, None]
    if isinstance(operation, Normalise):
        peak = (variances / (variances + operation.eps)).amax((1, 2))
        return (unit * (variances + operation.eps).rsqrt() / _unit(peak)[:, None, None])[..., None], peak
    assert isinstance(operation, Activate)
    powers = _mean_square(operation.activation, variances)
    peak = powers.amax((1, 2))
    new_unit, slopes = _unit(peak)[:, None, None], torch.zeros_like(powers)
    if kinds == 2 and (record := derivative(operation.activation)):
        slopes = _mean_square(record, variances.clamp(min=LEAST_VARIANCE)).sqrt() * (unit / new_unit)
    inverses = torch.where(shares > 0, shares.rsqrt(), 0.0)
    return torch.stack([variances, inverses, powers.sqrt() / new_unit, slopes], 3), peak


def _mean_square(activation: Activation, variances: Tensor) -> Tensor:
    on_host = variances.nan_to_num().cpu().numpy().ravel()  # a variance out of range is reported at the end
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(mean_square(activation, on_host)).view(variances.shape).to(variances.device)

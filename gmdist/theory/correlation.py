"""How correlations pass through an infinitely wide network, on the CPU or on any torch device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.theory import hermite, kernel_loops

_CPU_PATCH = 2**16


@dataclass(frozen=True)
class Scales:
    """What the recursion needs of each input alone. The last axis of each array is the input."""

    #: The variance after each affine map.
    variances: np.ndarray
    #: E φ² after each but the last.
    powers: np.ndarray
    #: Over (map, 2): the square roots of the weights' and the bias's shares of that variance.
    shares: np.ndarray

    def __getitem__(self, inputs: slice | np.ndarray) -> Scales:
        return Scales(*(np.ascontiguousarray(each[..., inputs]) for each in (self.variances, self.powers, self.shares)))


def mean_square(activation: Activation, variances: np.ndarray) -> np.ndarray:
    """E φ(z)² for Gaussian z."""
    if activation.sides is not None:
        gaussian_moment = math.prod(range(1, 2 * activation.growth, 2))
        return activation.side_moment(2) * gaussian_moment * variances**activation.growth * (variances > 0)
    if activation.product is not None:
        q = torch.from_numpy(variances)
        return activation.product(torch.ones_like(q), q, q).numpy()
    return hermite.hermite_table(activation).power(variances)


def _two_sided(activation: Activation) -> tuple[float, float]:
    """The correlation of φ(z) with φ(−z), and the weight of the kink at zero."""
    assert activation.sides is not None
    (left, right), power = activation.sides, 2 * activation.side_moment(2)
    return 2 * left * right / power, (left + right) ** 2 / power / math.pi


def propagate(activation: Activation, cosines: Tensor, rows: Scales, columns: Scales, *, fused: bool) -> None:
    """From the cosines between inputs to the correlations between outputs, in place."""
    if fused and activation.sides is not None and activation.growth:
        kernel_loops.power_layers(
            cosines.numpy(), rows.shares, columns.shares, activation.growth, *_two_sided(activation)
        )
        return
    series = activation.sides is None and activation.product is None
    step = max(1, _CPU_PATCH // cosines.shape[1]) if fused and not series else len(cosines)
    for start in range(0, len(cosines), step):
        c, part = cosines[start : start + step], rows[start : start + step]
        for layer in range(len(rows.shares)):
            if layer and series:
                _by_series(activation, c, part, columns, layer - 1, fused=fused)
            after = _closed_form(activation, c, part, columns, layer - 1) if layer and not series else c
            if fused:
                kernel_loops.mix_rows(after.numpy(), c.numpy(), part.shares[layer], columns.shares[layer])
                continue
            (a, b), (others_a, others_b) = (
                torch.from_numpy(each.shares[layer]).to(c.device) for each in (part, columns)
            )
            mixed = (after * a[:, None]).mul_(others_a).addr_(b, others_b)
            torch.where(mixed.abs() > 1 - kernel_loops.SAME, mixed.sign(), mixed, out=c)


def _at_layer(c: Tensor, scales: Scales, layer: int) -> tuple[Tensor, Tensor]:
    """The variances, and one over the root mean square of the activations."""
    power = scales.powers[layer]
    inverse = np.divide(1, np.sqrt(power), out=np.zeros_like(power), where=power > 0)
    return torch.from_numpy(scales.variances[layer]).to(c.device), torch.from_numpy(inverse).to(c.device)


def _closed_form(activation: Activation, c: Tensor, rows: Scales, columns: Scales, layer: int) -> Tensor:
    if activation.product is not None:
        (p, left), (q, right) = _at_layer(c, rows, layer), _at_layer(c, columns, layer)
        return activation.product(c, p[:, None], q).mul_(left[:, None]).mul_(right)
    # The arc-cosine kernels, for a function that is a power on each side of zero.
    opposite, kink = _two_sided(activation)
    if activation.growth == 0:
        return c.acos().mul_((opposite - 1) / math.pi).add_(1)
    if activation.growth == 2:
        return kernel_loops.after_square(c)
    size = c.abs()
    return torch.where(c > 0, c, -opposite * c) + kink * (((1 - size) * (1 + size)).sqrt() - size * size.acos())


def _by_series(activation: Activation, c: Tensor, rows: Scales, columns: Scales, layer: int, *, fused: bool) -> None:
    table = hermite.hermite_table(activation)
    terms = table.terms(rows.variances[layer], columns.variances[layer])
    own, others = (table.coefficients(each.variances[layer], terms) for each in (rows, columns))
    doubtful = None
    if terms == hermite.MAX_TERMS:
        rests = [torch.from_numpy(np.hypot(*each[-2:])).to(c.device) for each in (own, others)]
        doubtful = (c.abs() ** terms * rests[0][:, None] * rests[1] > hermite.TOLERANCE).nonzero(as_tuple=True)
        (p, left), (q, right), (i, j) = _at_layer(c, rows, layer), _at_layer(c, columns, layer), doubtful
        # The series is exact for equal inputs, and the integral's own error would part them.
        apart = (c[i, j] < 1) | ((p[i] - q[j]).abs() > 1e-12 * p[i])
        doubtful = i, j = i[apart], j[apart]
        integrals = hermite.integrate(activation, c[i, j], p[i], q[j]) * left[i] * right[j] if len(i) else c[i, j]
    if fused:
        kernel_loops.mehler_series(c.numpy(), np.ascontiguousarray(own.T), np.ascontiguousarray(others))
    else:
        total = torch.zeros_like(c)
        for a, b in zip(*(torch.from_numpy(each).to(c.device).flip(0) for each in (own, others)), strict=True):
            total.mul_(c).addr_(a, b)
        c.copy_(total)
    if doubtful is not None:
        c[doubtful] = integrals

"""The correlation of φ(u) with φ(v), for Gaussians that may each have a variance of their own."""

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.theory.kernels import hermite
from gmdist.theory.kernels.correlation import by_sides, mean_square

_AT_ONCE = 2**12


def correlation_after(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """E φ(u)φ(v) / √(E φ(u)² E φ(v)²), or 0 where either is 0. The variances p and q broadcast against c."""
    inverse_p, inverse_q = (_inverse_sizes(activation, each) for each in (p, q))
    if activation.sides is not None:
        return by_sides(activation, c).mul_(inverse_p > 0).mul_(inverse_q > 0)
    if activation.product is not None:
        return activation.product(c, p, q).mul_(inverse_p).mul_(inverse_q)
    parts = zip(*(each.expand_as(c).reshape(-1).split(_AT_ONCE) for each in (c, p, q)), strict=True)
    values = torch.cat([_by_series(activation, *part) for part in parts]).view(c.shape)
    return values.mul_(inverse_p > 0).mul_(inverse_q > 0)


def _inverse_sizes(activation: Activation, variances: Tensor) -> Tensor:
    powers = torch.from_numpy(mean_square(activation, variances.cpu().numpy().ravel())).to(variances.device)
    return torch.where(powers > 0, powers.rsqrt(), 0).view(variances.shape)


def _by_series(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    table, variances = hermite.hermite_table(activation), [each.cpu().numpy() for each in (p, q)]
    terms = table.terms(*variances)
    own, others = (torch.from_numpy(np.ascontiguousarray(table.coefficients(each, terms))).to(c) for each in variances)
    total = torch.zeros_like(c)
    for product in reversed((own * others).unbind()):
        total.mul_(c).add_(product)
    bound = c.abs() ** terms * torch.hypot(*own[-2:]) * torch.hypot(*others[-2:])
    (at,) = ((bound > hermite.TOLERANCE) & ((c < 1) | ((p - q).abs() > 1e-12 * p))).nonzero(as_tuple=True)
    if len(at):
        sizes = _inverse_sizes(activation, p[at]) * _inverse_sizes(activation, q[at])
        total[at] = hermite.integrate(activation, c[at], p[at], q[at]) * sizes
    return total

"""An activation on infinitely wide Gaussian layers that each have a covariance of their own, as after a bottleneck."""

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.theory.kernels import cpu_loops, hermite
from gmdist.theory.kernels.correlation import by_sides, mean_square

#: The most coefficients that are held at once.
_MOST_COEFFICIENTS = 2**22


def root_after(activation: Activation, root: Tensor) -> Tensor:
    """Given F with F Fᵀ = Cov z, an F′ with F′F′ᵀ = E φ(z) φ(z)ᵀ. Both are over (network, input, any)."""
    variances = root.square().sum(2)
    powers = torch.from_numpy(mean_square(activation, variances.numpy().ravel())).view_as(variances)
    if root.shape[1] == 1:
        return powers.sqrt()[..., None]
    directions = (root / variances.sqrt()[..., None]).nan_to_num(0, 0, 0)
    cosines = (directions @ directions.mT).clamp(-1, 1)
    cosines = torch.where(cosines.abs() > 1 - cpu_loops.SAME, cosines.sign(), cosines)
    correlations = _correlations_after(activation, cosines, variances, powers).nan_to_num(0, 0, 0)
    correlations.diagonal(dim1=1, dim2=2).fill_(1)
    values, vectors = torch.linalg.eigh(correlations)  # which, unlike Cholesky, takes a singular matrix
    return powers.sqrt()[..., None] * vectors * values.clamp(min=0).sqrt()[:, None]


def _correlations_after(activation: Activation, c: Tensor, variances: Tensor, powers: Tensor) -> Tensor:
    if activation.sides is not None:
        return by_sides(activation, c)
    p, q, sizes = variances[:, :, None], variances[:, None], powers.sqrt()
    if activation.product is not None:
        return activation.product(c, p, q) / sizes[:, :, None] / sizes[:, None]
    step = max(1, _MOST_COEFFICIENTS // (hermite.MAX_TERMS * c.shape[1]))
    parts = zip(c.split(step), variances.nan_to_num().split(step), sizes.split(step), strict=True)
    return torch.cat([_by_series(activation, *part) for part in parts])


def _by_series(activation: Activation, c: Tensor, variances: Tensor, sizes: Tensor) -> Tensor:
    """Mehler's formula, as in `hermite.py`."""
    table, flat = hermite.hermite_table(activation), variances.numpy().ravel()
    terms = table.terms(flat)
    coefficients = torch.from_numpy(np.ascontiguousarray(table.coefficients(flat, terms))).view(-1, *variances.shape)
    total = torch.zeros_like(c)
    for each in reversed(coefficients.unbind()):
        total.mul_(c).addcmul_(each[:, :, None], each[:, None])
    rests = torch.hypot(*coefficients[-2:])
    is_doubtful = (c.abs() ** terms * rests[:, :, None] * rests[:, None] > hermite.TOLERANCE) & (c < 1)
    network, i, j = is_doubtful.tril(-1).nonzero(as_tuple=True)
    if len(network):
        integrals = hermite.integrate(activation, c[network, i, j], variances[network, i], variances[network, j])
        total[network, i, j] = total[network, j, i] = integrals / sizes[network, i] / sizes[network, j]
    return total

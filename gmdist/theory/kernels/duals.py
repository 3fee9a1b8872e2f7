"""The correlation of φ(u) with φ(v), for Gaussians that may each have a variance of their own."""

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.theory.kernels import hermite, torch_loops
from gmdist.theory.kernels.correlation import by_sides, mean_square

#: The most coefficients that a card holds at once.
_MOST_COEFFICIENTS = 2**23


def correlation_after(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """E φ(u)φ(v) / √(E φ(u)² E φ(v)²), or 0 where either is 0. The variances p and q broadcast against c."""
    if not c.numel():
        return c.clone()
    if activation.sides is None and activation.product is not None:
        inverse_p, inverse_q = (_inverse_sizes(activation, each) for each in (p, q))
        return activation.product(c, p, q).mul_(inverse_p).mul_(inverse_q)
    values = by_sides(activation, c) if activation.sides is not None else _by_series(activation, c, p, q)
    if mean_square(activation, np.zeros(1))[0] == 0:
        values.masked_fill_(p == 0, 0).masked_fill_(q == 0, 0)
    return values


def _inverse_sizes(activation: Activation, variances: Tensor) -> Tensor:
    assert activation.product is not None
    powers = activation.product(torch.ones_like(variances), variances, variances)
    return torch.where(powers > 0, powers.rsqrt(), 0)


def _by_series(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """Mehler's formula, and integrals where that is in doubt."""
    matrices, rows, columns = _as_matrices(c, p, q)
    table = hermite.hermite_table(activation)
    if c.device.type == "cpu":
        sums, is_doubtful = table.sums(matrices.numpy(), rows.numpy(), columns.numpy())
        values, doubtful = torch.from_numpy(sums), torch.from_numpy(is_doubtful)
    else:
        values, doubtful = torch.zeros_like(matrices), torch.zeros_like(matrices, dtype=torch.bool)
        _sum_on_card(table, matrices, rows.cpu().numpy(), columns.cpu().numpy(), values, doubtful)
    if doubtful.any():
        entries = (each.expand_as(matrices)[doubtful] for each in (matrices, rows[:, :, None], columns[:, None]))
        values[doubtful] = hermite.integrated_correlations(activation, *entries)
    return values.reshape(c.shape)


def _as_matrices(c: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """c over (matrix, row, column), with p over (matrix, row) and q over (matrix, column).

    Unless p is the same along c's last axis and q along the one before, each entry is a matrix of its own.
    """
    p, q = p.expand_as(c), q.expand_as(c)
    if c.ndim > 1 and p.stride(-1) == 0 and q.stride(-2) == 0:
        rows, columns = c.shape[-2:]
        return c.reshape(-1, rows, columns), p[..., 0].reshape(-1, rows), q[..., 0, :].reshape(-1, columns)
    return c.reshape(-1, 1, 1), p.reshape(-1, 1), q.reshape(-1, 1)


def _sum_on_card(
    table: hermite.HermiteTable, c: Tensor, p: np.ndarray, q: np.ndarray, values: Tensor, doubtful: Tensor
) -> None:
    """`HermiteTable.sums` in torch, into zeroed `values` and `doubtful`. The longest axis is halved until it fits."""
    terms = table.terms(p, q)
    if (p.size + q.size) * terms > _MOST_COEFFICIENTS:
        axis = int(np.argmax(c.shape))
        for half in (slice(c.shape[axis] // 2), slice(c.shape[axis] // 2, None)):
            m, i, j = (half if each == axis else slice(None) for each in range(3))
            _sum_on_card(table, c[m, i, j], p[m, i], q[m, j], values[m, i, j], doubtful[m, i, j])
        return

    def coefficients(variances: np.ndarray) -> Tensor:
        basis = (torch.from_numpy(each).to(c.device) for each in table.spline_basis(variances.ravel()))
        rows, weights = basis
        return torch_loops.coefficients(table.spline_on(c.device), rows, weights, terms).view(-1, *variances.shape)

    p, q = p[:, :, None], q[:, None]
    own, others = coefficients(p), coefficients(q)
    for a, b in zip(own.unbind()[::-1], others.unbind()[::-1], strict=True):
        values.mul_(c).addcmul_(a, b)
    if terms == hermite.MAX_TERMS:
        rows, columns = (torch.tensor(each, device=c.device) for each in (p, q))
        doubtful[hermite.doubtful_entries(c, rows, columns, own, others)] = True

"""`cpu_loops` for tensors on any device, in plain torch. Each operation is a launch there, so they are few."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gmdist.theory.kernels.cpu_loops import SAME, TABLE_INTERVALS

#: A series is summed as up to this many interleaved ones, which may hold this many numbers between them.
_MOST_CHAINS, _CHAIN_ENTRIES = 16, 2**25


def mix_rows(before: Tensor, c: Tensor, shares: Tensor, others: Tensor) -> None:
    torch.mul(before, shares[0, :, None], out=c).mul_(others[0]).addr_(shares[1], others[1])
    # Those within SAME of ±1 are doubled, so that the clamp makes them ±1.
    c.add_(functional.hardshrink(c, 1 - SAME)).clamp_(-1, 1)


def arc_cosine_layers(c: Tensor, shares: Tensor, others: Tensor, opposite: float, kink: float) -> None:
    """`cpu_loops.power_layers`, for a function that is linear on each side of zero."""
    for layer in range(len(shares)):
        mix_rows(arc_cosine(c, opposite, kink) if layer and kink else c, c, shares[layer], others[layer])


def arc_cosine(c: Tensor, opposite: float, kink: float) -> Tensor:
    # √(1 − c²) + c asin c. Written in the angle, it is stationary in it, so rounding does no harm near ±1.
    angle = c.asin()
    return angle.cos().addcmul_(c, angle).mul_(kink).add_(c, alpha=(1 - opposite) / 2)


def coefficients(spline: Tensor, rows: Tensor, weights: Tensor, terms: int) -> Tensor:
    """`HermiteTable.coefficients`, from its spline and a `spline_basis`."""
    needed = spline[:, : terms + 2].contiguous()
    values = functional.embedding_bag(rows, needed, mode="sum", per_sample_weights=weights).T
    powers, kept = values[:2], values[2:]
    left = (powers - kept.square().unflatten(0, (-1, 2)).sum(0)).clamp_(min=0).sqrt_()
    return torch.cat([kept, left])


def mehler_series(c: Tensor, own: Tensor, others: Tensor) -> None:
    """Σₖ own[k, i] others[k, j] cᵏ. With n chains, chain r sums the terms r, r + n, … by Horner's rule in cⁿ."""
    chains = max(1, min(_MOST_CHAINS, _CHAIN_ENTRIES // c.numel(), math.isqrt(2 * len(own))))
    stride, sums = c**chains, c.new_zeros(chains, *c.shape)
    for a, b in zip(own.split(chains)[::-1], others.split(chains)[::-1], strict=True):
        sums[: len(a)].mul_(stride).addcmul_(a[:, :, None], b[:, None, :])
    for chain in reversed(range(chains - 1)):
        sums[chain].addcmul_(sums[chain + 1], c)
    c.copy_(sums[0])


def look_up(c: Tensor, table: np.ndarray) -> Tensor | None:
    """The table's values at the cosines `c`, or None if any falls on a piece that is NaN."""
    position = functional.threshold(1 - c.abs(), SAME, 0, inplace=True).sqrt_().mul_(TABLE_INTERVALS)
    piece = position.int().clamp_(max=TABLE_INTERVALS - 1)
    x = position.sub_(piece)
    cubic = torch.from_numpy(table.T.copy()).to(c.device)[:, piece.add_(c < 0, alpha=TABLE_INTERVALS)]
    values = torch.addcmul(cubic[0], cubic[1].addcmul_(cubic[2].addcmul_(cubic[3], x), x), x)
    return None if np.isnan(table).any() and values.isnan().any() else values  # only a gapped table makes the host wait

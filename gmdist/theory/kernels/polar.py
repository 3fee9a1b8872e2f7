"""A few entries' correlation of φ(u) with φ(v) in plain torch, so that a card need not wait for the CPU.

It is a double integral in polar coordinates, by a fixed rule. That suits a φ that bends only around zero.
"""

import math
from functools import cache

import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.network.quadrature import unit_rule
from gmdist.theory.kernels.integrals import LOG_VARIANCES

#: The most entries that it is asked for, and how many it takes at once.
MOST_ENTRIES, _AT_ONCE = 128, 32
#: The integral ends at this radius, in standard deviations.
_RADIUS = 8.5
#: Of the tanh-sinh rule. It is good to 1e-11 up to a variance of 1e4, and to 1e-9 beyond.
_STEP = 0.05


def correlations(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """For vectors of entries."""
    ones = torch.ones_like(c)
    # Over (c or p or q, the product or either power, entry).
    arguments = torch.stack([c, ones, ones, p, p, q, q, p, q]).view(3, 3, -1)
    arguments[1:].clamp_(*map(math.exp, LOG_VARIANCES))
    parts = [_mean_products(activation, each) for each in arguments.split(_AT_ONCE, 2)]
    means = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    roots = means[1:].sqrt()
    return means[0] / roots[0] / roots[1]


@cache
def _rule(device: torch.device) -> tuple[Tensor, ...]:
    """Shares of an arc, and their weights; signed radii over (arc, u or v, radius), and their weights; ±1."""
    nodes, weights = map(torch.from_numpy, unit_rule(_STEP))
    radii = _RADIUS * torch.cat([nodes, -nodes])
    radial = _RADIUS * weights.repeat(2) * radii.abs() * (-radii * radii / 2).exp() / (2 * math.pi)
    # On the first arc u and v differ in sign, and on the second they agree.
    signed = torch.tensor([[1.0, -1.0], [1.0, 1.0]])[..., None] * radii
    parts = torch.stack([nodes, nodes.flip(0)]), weights, signed, radial, torch.tensor([1.0, -1.0])
    return tuple(each.to(device) for each in parts)


def _mean_products(activation: Activation, arguments: Tensor) -> Tensor:
    """E φ(u)φ(v), in few launches. u or v is zero at the ends of each arc, where the nodes crowd."""
    shares, weights, radii, radial, signs = _rule(arguments.device)
    arcs = (arguments[0][..., None] * signs).acos()  # θ and π − θ
    # Over (…, arc, u or v, place on the arc), and then radius.
    stds = arguments[1:].sqrt().movedim(0, -1)[..., None, :, None]
    values = activation.function((stds * (arcs[..., None, None] * shares).sin())[..., None] * radii[:, :, None])
    return ((values[..., 0, :, :] * values[..., 1, :, :]) @ radial @ weights * arcs).sum(-1)

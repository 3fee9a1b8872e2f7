"""A few entries' correlation of φ(u) with φ(v) in plain torch, so that a card need not wait for the CPU.

It is a double integral in polar coordinates, by a fixed rule. That suits a φ that bends only around zero.
"""

import math

import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.network.quadrature import unit_rule

#: The entries that it takes at once.
MOST_ENTRIES = 128
#: The integral ends at this radius, in standard deviations.
_RADIUS = 8.5
#: Of the tanh-sinh rule. It is good to 1e-11 up to a variance of 1e4, and to 1e-9 beyond.
_STEP = 0.05


def correlations(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """For vectors of entries."""
    ones = torch.ones_like(c)
    means = _mean_products(activation, torch.cat([c, ones, ones]), torch.cat([p, p, q]), torch.cat([q, p, q]))
    both, power_p, power_q = means.view(3, -1)
    return both / power_p.sqrt() / power_q.sqrt()


def _mean_products(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """E φ(u)φ(v). u or v is zero at the ends of each arc, where the nodes crowd."""
    nodes, weights = (torch.from_numpy(each).to(c.device) for each in unit_rule(_STEP))
    radius, angle = _RADIUS * nodes, c.acos()
    radial = _RADIUS * weights * radius * (-radius * radius / 2).exp() / (2 * math.pi)
    total = torch.zeros_like(c)
    for arc, sign in ((angle, -1), (math.pi - angle, 1)):  # where u and v differ in sign, and where they agree
        u = (p.sqrt()[:, None] * (arc[:, None] * nodes).sin())[..., None] * radius
        v = (sign * q.sqrt()[:, None] * (arc[:, None] * nodes.flip(0)).sin())[..., None] * radius
        both = activation.function(u) * activation.function(v)
        both = 2 * both if activation.odd else both + activation.function(-u) * activation.function(-v)
        total += arc * (both @ radial @ weights)
    return total

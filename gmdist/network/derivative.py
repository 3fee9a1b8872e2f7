"""An activation's derivative, as an activation of its own, so that all the theory of the one applies to the other."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from gmdist.network import survey
from gmdist.network.activation_record import Activation


def _erf_slope_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """(4/π) / √((1 + 2p)(1 + 2q) − 4 cov²), arranged so that nothing cancels."""
    return ((1 - c).mul_(1 + c).mul_(p).mul_(q).add_((p + q) / 2 + 0.25)).rsqrt_().mul_(2 / math.pi)


def _cos_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """exp(−(p + q)/2) cosh(cov), arranged so that nothing overflows."""
    root, gap, size = p.sqrt() * q.sqrt(), p.sqrt() - q.sqrt(), c.abs()
    decay = (size - 1).mul_(root).addcmul_(gap, gap, value=-0.5).exp_()
    return size.mul_(root).mul_(-2).exp_().add_(1).mul_(decay).mul_(0.5)


def _gelu_slope(z: Tensor) -> Tensor:
    return (z * -math.sqrt(0.5)).erfc() / 2 + z * (z * z / -2).exp() / math.sqrt(2 * math.pi)


def _gelu_slope_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """The derivative of E φ(u)φ(v) in the covariance, which by Price's theorem is E φ′(u)φ′(v).

    With a = 1/(1 + p), b = 1/(1 + q) and sin θ = cov √(ab), it is ¼ + (θ + tan θ (a + b + ab / cos² θ)) / 2π.
    """
    a, b = 1 / (1 + p), 1 / (1 + q)
    shares = (p * a) * (q * b)
    sine = c * shares.sqrt()
    cosine_squared = (1 - c).mul_(1 + c).mul_(shares).add_(a + b - a * b)
    cosine = cosine_squared.sqrt()
    rest = (a * b / cosine_squared).add_(a + b).mul_(sine).div_(cosine)
    return rest.add_(torch.atan2(sine, cosine)).div_(2 * math.pi).add_(0.25)


def _tanh_slope(z: Tensor) -> Tensor:
    return 4 * _sigmoid_slope(2 * z)


def _sigmoid_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (-z).sigmoid()


#: Of the built-in activations that have no `sides`. Every one is bounded.
_BUILT_IN = {
    record.name: replace(record, growth=0)
    for record in (
        Activation("tanh", _tanh_slope),
        Activation("erf", lambda z: (-z * z).exp() * (2 / math.sqrt(math.pi)), product=_erf_slope_product),
        Activation("sin", lambda z: z.cos(), product=_cos_product),
        Activation("sigmoid", _sigmoid_slope),
        Activation("gelu", _gelu_slope, product=_gelu_slope_product),
        Activation("silu", lambda z: z.sigmoid() + z * _sigmoid_slope(z)),
        Activation("elu", lambda z: z.clamp(max=0).exp()),
        Activation("softplus", lambda z: z.sigmoid()),
    )
}


@lru_cache(maxsize=32)
def derivative(activation: Activation) -> Activation | None:
    """φ′ almost everywhere, which is what gradient descent sees. None if that is zero."""
    if activation.sides is not None:
        record = _of_powers(activation.sides, activation.growth)
    elif activation.name in _BUILT_IN:
        record = _BUILT_IN[activation.name]
    else:
        record = _of_own(activation)
    return record and replace(record, name=f"{activation.name}′", almost_everywhere=True)


def _of_powers(sides: tuple[float, float], growth: int) -> Activation | None:
    if not growth:
        return None
    left, right = -growth * sides[0], growth * sides[1]

    def function(z: Tensor) -> Tensor:
        return torch.full_like(z, left).masked_fill_(z > 0, right) * z.abs() ** (growth - 1)

    return Activation("", function, growth=growth - 1, sides=(left, right), odd=left == -right)


def _of_own(activation: Activation) -> Activation | None:
    def function(z: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            z = z.clone().requires_grad_()
            values = activation.function(z)
            return torch.autograd.grad(values.sum(), z)[0] if values.requires_grad else torch.zeros_like(z)

    if not any(survey.outline(function)):
        return None
    return Activation("", function, growth=max(activation.growth - 1, 0), smooth=False, jumps=survey.jumps(function))

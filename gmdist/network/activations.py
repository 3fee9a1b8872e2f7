"""The activations. Each is one record, which the sampler and the theory both read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from gmdist.network.names import parse_name, spell
from gmdist.runtime.floats import TAIL

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Activation:
    name: str
    #: A built-in one uses only the tensor methods that `runtime.elementary` also gives to SIMD lanes.
    function: Callable[[Tensor], Tensor]
    #: p such that |φ(z)| grows as |z|^p; 0 when φ is bounded.
    growth: int = 1
    #: (φ(−1), φ(1)) when φ(cz) = c^growth φ(z) for every c > 0.
    sides: tuple[float, float] | None = None
    odd: bool = False
    #: E φ(y + √q G)² as a function of (y, q), where quadrature would not do.
    smoothed_square: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    #: E φ(u)φ(v) for Gaussians, from their correlation and variances, where a closed form is known.
    product: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    #: Whether φ is known to be smooth away from zero.
    smooth: bool = True
    #: Where it jumps, away from zero.
    jumps: tuple[float, ...] = ()
    #: Of a user's function: its values at fixed points, and its means over fixed ranges.
    witness: tuple[float, ...] = ()
    outline: tuple[float, ...] = ()

    def witnesses(self, name: str | None = None) -> dict[str, list[float]]:
        """By which a store notices that it has changed. It may be known there by another name."""
        label = f"activation: {name or self.name}"
        return {label: list(self.witness), f"{label}, on average,": list(self.outline)} if self.witness else {}

    @property
    def homogeneous(self) -> bool:
        """Whether φ is linear on each side of zero."""
        return self.sides is not None and self.growth == 1

    @property
    def compiles(self) -> bool:
        """Whether `function` can run inside a CPU kernel."""
        return self.name in _PLAIN

    @property
    def one_sided(self) -> bool:
        """Whether φ is exactly zero for every negative argument."""
        return self.sides is not None and self.sides[0] == 0

    def is_zero(self, z: np.ndarray) -> np.ndarray:
        """Where φ(z) is exactly zero."""
        import torch

        return (self.function(torch.from_numpy(z)) == 0).numpy()

    def side_moment(self, order: int) -> float:
        """E φ(z)^order / E |z|^(growth · order) for a symmetric z, when φ has `sides`."""
        assert self.sides is not None
        return (self.sides[0] ** order + self.sides[1] ** order) / 2


def _leaky_relu(slope: float) -> Activation:
    def function(z: Tensor) -> Tensor:
        import torch

        return torch.nn.functional.leaky_relu(z, slope)

    return Activation(spell("leaky_relu", slope), function, sides=(-slope, 1))


def _gelu(z: Tensor) -> Tensor:
    return (z * -math.sqrt(0.5)).clamp(max=math.sqrt(-TAIL)).erfc() * z * 0.5


def _smoothed_sin_square(y: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.sin(y) ** 2 - np.cos(2 * y) * np.expm1(-2 * q) / 2


def _erf_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return (c * (p / (p + 0.5)).sqrt()).mul_((q / (q + 0.5)).sqrt()).asin_().mul_(2 / math.pi)


def _sin_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """exp(−(p + q)/2) sinh(cov), arranged so that nothing overflows."""
    root, gap, size = p.sqrt() * q.sqrt(), p.sqrt() - q.sqrt(), c.abs()
    decay = (size - 1).mul_(root).addcmul_(gap, gap, value=-0.5).exp_()
    return size.mul_(root).mul_(-2).expm1_().mul_(decay).mul_(0.5).copysign_(c)


def _gelu_product(c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """In terms of the shares p/(1 + p) and q/(1 + q)."""
    a, b = p / (1 + p), q / (1 + q)
    root = a.sqrt() * b.sqrt()
    shrunk = c * root
    cosine = (1 - shrunk * shrunk).clamp_(min=1e-300).sqrt_()
    smoothed = ((1 - a) - b).mul_(c).mul_(shrunk).add_(root).div_(cosine)
    return smoothed.addcmul_(c, shrunk.asin_().add_(math.pi / 2)).mul_(p.sqrt() / (2 * math.pi)).mul_(q.sqrt())


_PLAIN = {
    record.name: record
    for record in (
        Activation("relu", lambda z: z.relu(), sides=(0, 1)),
        Activation("linear", lambda z: z, sides=(-1, 1), odd=True),
        Activation("abs", lambda z: z.abs(), sides=(1, 1)),
        Activation("step", lambda z: z.sign().relu(), growth=0, sides=(0, 1)),
        Activation("sign", lambda z: z.sign(), growth=0, sides=(-1, 1), odd=True),
        Activation("square", lambda z: z * z, growth=2, sides=(1, 1)),
        Activation("tanh", lambda z: z.tanh(), growth=0, odd=True),
        Activation("erf", lambda z: z.erf(), growth=0, odd=True, product=_erf_product),
        Activation(
            "sin", lambda z: z.sin(), growth=0, odd=True, smoothed_square=_smoothed_sin_square, product=_sin_product
        ),
        Activation("sigmoid", lambda z: z.clamp(min=TAIL).sigmoid(), growth=0),
        Activation("gelu", _gelu, product=_gelu_product),
        Activation("silu", lambda z: z * z.clamp(min=TAIL).sigmoid()),
        Activation("elu", lambda z: z.relu() + z.clamp(max=0).expm1()),
        Activation("softplus", lambda z: z.clamp(min=TAIL).logaddexp(z.new_zeros(1))),
    )
}
NAMES = (*_PLAIN, "leaky_relu(0.25)")


def activation(text: str) -> Activation:
    if ":" in text:
        from gmdist.network.own import own_activation

        return own_activation(text)
    return _built_in(text)


@cache
def _built_in(text: str) -> Activation:
    name, parameter = parse_name("activation", text, NAMES)
    return _PLAIN[name] if parameter is None else _leaky_relu(parameter)


def activation_name(value: object) -> str:
    """The one spelling of a built-in name, a "module:function", or a callable."""
    if callable(value):
        from gmdist.network.own import register

        return register(value)
    return activation(value if isinstance(value, str) else repr(value)).name

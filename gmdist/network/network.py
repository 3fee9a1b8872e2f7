"""The description of a random network, which the sampler and the theory share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gmdist.errors import GmdistError, finite_number, whole_number
from gmdist.network import activations, laws
from gmdist.network.names import parse_name

MAX_WIDTH = 10**12
MAX_DEPTH = 10_000

_DEFAULTS: dict[str, Any] = {
    "weights": "normal",
    "biases": "normal",
    "weight_variance": 2.0,
    "bias_variance": 0.0,
    "bias_scaling": "constant",
}
_INITS: dict[str, dict[str, Any]] = {
    "pytorch": {
        "weights": "uniform",
        "biases": "uniform",
        "weight_variance": 1 / 3,
        "bias_variance": 1 / 3,
        "bias_scaling": "fan_in",
    },
    "he": {},
    "lecun": {"weight_variance": 1.0},
    "critical": {},
}


@dataclass(frozen=True)
class Layer:
    """One affine map, with the variance of each single weight and bias."""

    fan_in: int
    width: int
    weight_variance: float
    bias_variance: float


@dataclass(frozen=True, init=False)
class Network:
    """A fully connected network with one output, and the law of its parameters.

    A layer is `z = W h + b`, with `Var W = weight_variance / fan_in` and `Var b = bias_variance`
    (over fan_in too when `bias_scaling="fan_in"`). Give the hidden `widths`, or a `width` and a `depth`;
    a `depth` alone means infinite width. An `init` fills in the fields that are not given.
    The `activation` is a name, a "module:function", or any elementwise callable.
    """

    widths: tuple[float, ...]
    activation: str
    weights: str
    biases: str
    weight_variance: float
    bias_variance: float
    bias_scaling: str

    def __init__(
        self,
        widths: Iterable[float] | None = None,
        *,
        width: float | None = None,
        depth: int | None = None,
        activation: str | Callable[[Any], Any] = "relu",
        init: str | None = None,
        weights: str | None = None,
        biases: str | None = None,
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        bias_scaling: str | None = None,
    ) -> None:
        given = {
            "weights": weights,
            "biases": biases,
            "weight_variance": weight_variance,
            "bias_variance": bias_variance,
            # An explicit bias_variance is Var b itself, whatever the init.
            "bias_scaling": "constant" if bias_scaling is None and bias_variance is not None else bias_scaling,
        }
        init = None if init is None else self.init_name(init)
        fields = _DEFAULTS | _INITS.get(init or "", {}) | {k: v for k, v in given.items() if v is not None}
        fields |= {
            "widths": _hidden_widths(widths, width, depth),
            "activation": activations.activation_name(activation),
            "weights": laws.law(str(fields["weights"])).name,
            "biases": laws.law(str(fields["biases"]), "biases").name,
            "weight_variance": finite_number("weight_variance", fields["weight_variance"]),
            "bias_variance": finite_number("bias_variance", fields["bias_variance"], allow_zero=True),
            "bias_scaling": parse_name("bias_scaling", fields["bias_scaling"], ("constant", "fan_in"))[0],
        }
        vars(self).update(fields)
        if not laws.law(self.biases).independent:
            raise GmdistError(f"biases: {self.biases} describes a matrix; use an i.i.d. law such as 'normal'")
        if init == "critical" and weight_variance is None:
            from gmdist.network.critical import critical_weight_variance

            vars(self)["weight_variance"] = critical_weight_variance(
                self.nonlinearity, self.bias_law, self.limit_bias_variance
            )

    @staticmethod
    def init_name(text: str) -> str:
        return parse_name("init", text, _INITS)[0]

    @property
    def depth(self) -> int:
        """The number of hidden layers."""
        return len(self.widths)

    @property
    def nonlinearity(self) -> activations.Activation:
        return activations.activation(self.activation)

    @property
    def weight_law(self) -> laws.Law:
        return laws.law(self.weights)

    @property
    def bias_law(self) -> laws.Law:
        """The law of the biases; normal when there are none, since zero is a normal of variance 0."""
        return laws.law(self.biases if self.bias_variance else "normal")

    @property
    def limit_bias_variance(self) -> float:
        """The variance of a bias that follows an infinitely wide layer."""
        return self.bias_variance if self.bias_scaling == "constant" else 0.0

    @property
    def can_tie(self) -> bool:
        """Whether a pre-activation can cancel to exactly zero."""
        return self.weight_law.lattice and (self.bias_law.lattice or not self.bias_variance)

    def layers(self, features: int) -> list[Layer]:
        """The depth + 1 affine maps, for inputs with this many features."""
        if math.inf in self.widths:
            raise GmdistError("width: an infinite network cannot be sampled; give a finite width or widths")
        widths = [int(width) for width in self.widths]
        return [
            Layer(
                fan_in,
                width,
                self.weight_variance / fan_in,
                self.limit_bias_variance or self.bias_variance / fan_in,
            )
            for fan_in, width in zip([features, *widths], [*widths, 1], strict=True)
        ]


def _hidden_widths(widths: Iterable[float] | None, width: float | None, depth: int | None) -> tuple[float, ...]:
    if depth is not None:
        depth = whole_number("depth", depth, 1, MAX_DEPTH)
    if widths is None:
        if depth is None:
            raise GmdistError("depth: missing; give a depth (with a width), or a list of widths")
        return (_width("width", math.inf if width is None else width),) * depth
    if width is not None:
        raise GmdistError("width: cannot be given with widths; keep one of them")
    if isinstance(widths, str) or not isinstance(widths, Iterable):
        raise GmdistError(f"widths: must be a list with one width for each hidden layer, not {widths!r}")
    result = tuple(_width("widths", each) for each in widths)
    if not 1 <= len(result) <= MAX_DEPTH:
        raise GmdistError(f"widths: must list from 1 to {MAX_DEPTH:,} hidden layers, not {len(result):,}")
    if depth not in (None, len(result)):
        raise GmdistError(f"depth: is {depth}, but widths lists {len(result)} layers; leave depth out")
    return result


def _width(field: str, value: float) -> float:
    return math.inf if value == math.inf else whole_number(field, value, 1, MAX_WIDTH)

"""A Python function of tensors, recorded as a tree that a Triton kernel evaluates. So each formula is written once.

A tree is ("argument", index), ("number", value), or the name of an operation followed by its operands' trees.
"""

from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

Tree = tuple[Any, ...]


class _Recorder:
    """Stands for a tensor. It has the methods that the built-in activations use, as SIMD lanes do."""

    def __init__(self, *tree: Any) -> None:
        self.tree = tree

    def _apply(self, name: str, *others: "_Recorder | float") -> "_Recorder":
        operands = (each.tree if isinstance(each, _Recorder) else ("number", float(each)) for each in others)
        return _Recorder(name, self.tree, *operands)

    __add__, __sub__, __mul__ = partialmethod(_apply, "+"), partialmethod(_apply, "-"), partialmethod(_apply, "*")
    abs, sign, sin = partialmethod(_apply, "abs"), partialmethod(_apply, "sign"), partialmethod(_apply, "sin")
    erf, erfc, tanh = partialmethod(_apply, "erf"), partialmethod(_apply, "erfc"), partialmethod(_apply, "tanh")
    expm1, sigmoid = partialmethod(_apply, "expm1"), partialmethod(_apply, "sigmoid")
    logaddexp = partialmethod(_apply, "logaddexp")

    def relu(self) -> "_Recorder":
        return self.clamp(min=0)

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Recorder":
        raised = self if min is None else self._apply("at least", min)
        return raised if max is None else raised._apply("at most", max)

    def new_zeros(self, size: int) -> float:
        return 0.0


@cache
def record(function: Callable[..., Any], arguments: int = 1) -> Tree:
    recorded: _Recorder = function(*(_Recorder("argument", index) for index in range(arguments)))
    return recorded.tree


@triton.jit
def evaluate(TREE: tl.constexpr, arguments: tl.tuple) -> tl.tensor:
    """In float64. The tree is walked while the kernel compiles, which leaves only the arithmetic."""
    if TREE[0] == "argument":
        result = arguments[TREE[1]]
    elif TREE[0] == "number":
        result = tl.full(arguments[0].shape, TREE[1], tl.float64)
    elif len(TREE) == 2:
        result = _unary(TREE[0], evaluate(TREE[1], arguments))
    else:
        result = _binary(TREE[0], evaluate(TREE[1], arguments), evaluate(TREE[2], arguments))
    return result


@triton.jit
def _unary(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if NAME == "abs":
        y = tl.abs(x)
    elif NAME == "sign":
        y = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))
    elif NAME == "sin":
        y = libdevice.sin(x)
    elif NAME == "erf":
        y = libdevice.erf(x)
    elif NAME == "erfc":
        y = libdevice.erfc(x)
    elif NAME == "tanh":
        y = libdevice.tanh(x)
    elif NAME == "expm1":
        y = libdevice.expm1(x)
    elif NAME == "sigmoid":
        y = 1.0 / (1.0 + tl.exp(-x))
    return y


@triton.jit
def _binary(NAME: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if NAME == "+":
        z = x + y
    elif NAME == "-":
        z = x - y
    elif NAME == "*":
        z = x * y
    elif NAME == "at least":  # a NaN stays, here and below
        z = tl.where(x < y, y, x)
    elif NAME == "at most":
        z = tl.where(x > y, y, x)
    elif NAME == "logaddexp":
        z = tl.where(x < y, y, x) + libdevice.log1p(tl.exp(-tl.abs(x - y)))
    return z

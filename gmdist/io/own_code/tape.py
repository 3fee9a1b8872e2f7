"""The record of how random numbers became a module's parameters and outputs, as torch's own operations.

A *value* is one stretch of memory whose contents are random. Steps read and write it through `View`s, so slices,
transposes and tied parameters need no steps of their own. Whatever is the same in every module is a plain tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NotReplayable(Exception):
    """Its text says why, as a clause about the user's code: "it reads a random value into Python"."""


class View(NamedTuple):
    """A tensor within a value. Strides and the offset count elements."""

    value: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Step:
    #: An overload in `torch.ops.aten`, or `watch.truncated_normal_`.
    operation: Any
    #: With a `View` for each random tensor.
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    #: For each tensor that it returns, the new value; or None if that is one of its arguments.
    made: tuple[View | None, ...] = ()
    #: The arguments that it changes in place.
    changed: tuple[View, ...] = ()
    #: Whether it fills all of its first argument's value, which no earlier step has touched.
    starts: bool = False
    #: Its number among the steps that draw random numbers, if it is one.
    stream: int | None = None

    @cached_property
    def name(self) -> str:
        """Without the overload: "uniform_"."""
        return str(self.operation.__name__).partition(".")[0]

    @cached_property
    def views(self) -> list[View]:
        return [each for each in leaves((self.arguments, self.keywords)) if isinstance(each, View)]

    @cached_property
    def constants(self) -> list[Tensor]:
        return tensors_in((self.arguments, self.keywords))

    @cached_property
    def written(self) -> list[View]:
        return [*self.changed, *(each for each in self.made if each is not None)]


@dataclass(frozen=True, eq=False)
class Tape:
    steps: list[Step]
    #: The size of each value.
    value_bytes: list[int]
    results: dict[str, View | Tensor]
    #: How many of torch's functions Python called. It measures the time that a replay saves.
    calls: int

    def steps_behind(self, names: Iterable[str]) -> list[Step]:
        """The steps that these results depend on, in order. A draw that was wholly overwritten is not among them."""
        needed = {found.value for name in names if isinstance(found := self.results[name], View)}
        kept = []
        for step in reversed(self.steps):
            if any(view.value in needed for view in step.written):
                kept.append(step)
                needed.update(view.value for view in step.views)
        return kept[::-1]

    def same_as(self, other: "Tape") -> bool:
        mine, theirs = (list(leaves(each._contents())) for each in (self, other))
        return len(mine) == len(theirs) and all(map(_same, mine, theirs))

    def _contents(self) -> Any:
        return [(step.operation, step.arguments, step.keywords, step.made) for step in self.steps], self.results


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    return type(one) is type(other) and bool(one == other or (one != one and other != other))


def agree(expected: Tensor, found: Tensor, share: float, floor: float = 0.0) -> bool:
    """To within this share of the largest value, or to within `floor`."""
    if expected.shape != found.shape or not (expected.is_floating_point() or expected.is_complex()):
        return _same(expected, found.to(expected.dtype))
    tolerance = max(max(share, 4 * torch.finfo(expected.dtype).eps) * largest(expected), floor)
    return torch.allclose(expected, found.to(expected.dtype), 0, tolerance, equal_nan=True)


def largest(tensor: Tensor) -> float:
    """The size of its largest finite value."""
    return float(tensor.abs().nan_to_num_(0, 0).max()) if tensor.numel() else 0.0


def leaves(nested: Any) -> Iterator[Any]:
    """Of an operation's arguments. Torch's own walk of a tree is slower, and would open a `View`."""
    for each in nested.values() if isinstance(nested, dict) else nested:
        if type(each) in (list, tuple, dict):
            yield from leaves(each)
        else:
            yield each


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """With a function of each tensor and each `View` in its place."""
    if type(nested) in (list, tuple):
        return type(nested)([mapped(function, each) for each in nested])
    if type(nested) is dict:
        return {name: mapped(function, each) for name, each in nested.items()}
    return function(nested) if isinstance(nested, View | Tensor) else nested


def tensors_in(returned: Any) -> list[Tensor]:
    return [returned] if isinstance(returned, Tensor) else [x for x in leaves([returned]) if isinstance(x, Tensor)]


def named_arguments(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """All of an aten operation's arguments by name, with its defaults."""
    declared = operation._schema.arguments
    given = {each.name: value for each, value in zip(declared, arguments, strict=False)}
    return {each.name: each.default_value for each in declared} | given | keywords


def fills(shape: tuple[int, ...], strides: tuple[int, ...], elements: int) -> bool:
    """Whether a tensor has each of its memory's elements once."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return expected == elements

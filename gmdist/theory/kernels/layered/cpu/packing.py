"""An input's scales as one row of numbers, in the order in which the compiled loops read them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gmdist.network import Activation
from gmdist.network.derivative import derivative
from gmdist.theory.kernels import hermite
from gmdist.theory.kernels.correlation import two_sided
from gmdist.theory.kernels.layered.cpu import instructions as codes
from gmdist.theory.kernels.layered.program import Activate, Gram, Program
from gmdist.theory.kernels.layered.scales import Scales

#: The activations with a compiled closed form, and the variance that the form adds to theirs.
_SMOOTHED = {"erf": (codes.ERF, 0.5), "gelu": (codes.GELU, 1.0)}
#: A series' last terms of one parity are left out while their squares sum to less than this share of E φ².
_NEGLIGIBLE = {np.dtype(np.float32): 1e-8, np.dtype(np.float64): 1e-14}
#: The coefficients that are made at once.
_AT_ONCE = 2**20


class Packing:
    """It suits the variances of the inputs in `sides`, since those decide how many terms a series needs."""

    def __init__(self, program: Program, sides: Sequence[Scales], dtype: np.dtype) -> None:
        self._program, self._dtype = program, dtype
        self.layouts = np.zeros(len(program.operations), codes.LAYOUT)
        #: For each operation that is a series: φ, then φ′ if it is needed, each with the terms to ask its table for.
        self._series: dict[int, list[tuple[Activation, int]]] = {}
        #: Whether the compiled loops can be trusted with these variances.
        self.is_possible = True
        #: How many numbers each input has.
        self.size = 0
        for index, scales in sides[0].of.items():
            operation, layout = program.operations[index], self.layouts[index]
            if isinstance(operation, Activate):
                self._describe(index, operation.activation, [side.of[index].numpy()[..., 0] for side in sides])
                self.size += int(layout["form"] == codes.ARC_COSINE)
                count = operation.places * int(layout["per_position"])
            else:
                layout["per_position"], count = (
                    operation.channels if isinstance(operation, Gram) else 1,
                    scales[0].numel(),
                )
            layout["start"] = self.size
            self.size += count

    def _describe(self, index: int, activation: Activation, variances: list[np.ndarray]) -> None:
        layout = self.layouts[index]
        if activation.sides is not None and activation.growth < 2:
            layout["form"], layout["per_position"] = codes.ARC_COSINE if activation.growth else codes.STEP, 2
            layout["opposite"], layout["kink"] = two_sided(activation)
            return
        if activation.name in _SMOOTHED:
            layout["form"], layout["per_position"] = _SMOOTHED[activation.name][0], 5
            return
        # Where a variance is zero, only the constant term counts.
        positive = np.concatenate([each[each > 0] for each in variances])
        ends = (positive.min(), positive.max()) if len(positive) else (1.0, 1.0)
        functions = [activation, *([derivative(activation)] if self._program.kinds == 2 else [])]
        self._series[index] = []
        for kind, function in enumerate(filter(None, functions)):
            table = hermite.hermite_table(function)
            terms = table.terms(np.array(ends))
            probes = table.coefficients(np.geomspace(*ends, 2 + int(4 * math.log(ends[1] / ends[0]))), terms)
            for parity in (0, 1):
                left_out = np.cumsum(probes[parity::2][::-1] ** 2, axis=0).max(axis=1)
                layout["terms"][kind, parity] = max((left_out > _NEGLIGIBLE[self._dtype]).sum(), 1)
            layout["is_cut"][kind] = terms == hermite.MAX_TERMS
            # The table cannot follow a function that oscillates for ever, as sin does. Its closed form can.
            self.is_possible &= terms < hermite.MAX_TERMS or function.product is None
            self._series[index].append((function, terms))
        layout["form"], layout["per_position"] = codes.SERIES, 1 + layout["terms"].sum() + self._program.kinds

    def rows(self, scales: Scales) -> np.ndarray:
        """Over (input, number)."""
        packed = np.zeros((len(scales), self.size), self._dtype)
        with np.errstate(over="ignore"):  # a number too large for float32 shows in the result
            for index, tensor in scales.of.items():
                operation, layout, values = self._program.operations[index], self.layouts[index], tensor.numpy()
                start = int(layout["start"])
                if not isinstance(operation, Activate):
                    packed[:, start : start + values[0].size] = values.reshape(len(values), -1)
                    continue
                values = values.reshape(len(values), operation.places, 4)
                if layout["form"] == codes.ARC_COSINE:
                    packed[:, start - 1] = values[:, 0, 3]
                part = packed[:, start : start + operation.places * layout["per_position"]]
                part = part.reshape(len(values), operation.places, -1)
                at_once = max(1, _AT_ONCE // part[0].size)
                for first in range(0, len(values), at_once):
                    inputs, place = slice(first, first + at_once), 0
                    for numbers in self._numbers(index, operation.activation, *np.moveaxis(values[inputs], 2, 0)):
                        numbers = np.atleast_3d(numbers)
                        part[inputs, :, place : place + numbers.shape[2]] = numbers
                        place += numbers.shape[2]
        return packed

    def _numbers(
        self, index: int, activation: Activation, variance: Any, inverse: Any, size: Any, slope: Any
    ) -> Iterator[np.ndarray]:
        """Those of each position, as `activations.py` lists them. Each is over (input, position), or has a third axis."""
        yield inverse
        layout = self.layouts[index]
        if layout["form"] in (codes.ARC_COSINE, codes.STEP):
            yield size
        elif layout["form"] == codes.SERIES:
            for kind, (function, terms) in enumerate(self._series[index]):
                table = hermite.hermite_table(function)
                coefficients = table.coefficients(variance.ravel(), terms).T.reshape(*variance.shape, -1)
                for parity, count in enumerate(layout["terms"][kind]):
                    yield coefficients[..., parity::2][..., :count][..., ::-1] * (slope if kind else size)[..., None]
                yield np.hypot(coefficients[..., -2], coefficients[..., -1])
        else:
            yield from _smoothed_numbers(activation, variance, size, slope)


def _smoothed_numbers(activation: Activation, variance: np.ndarray, size: np.ndarray, slope: np.ndarray) -> list[Any]:
    """The sizes are divided by the root of what `_erf_or_gelu` gives for a position with itself."""
    form, added = _SMOOTHED[activation.name]
    share, rest = variance / (variance + added), added / (variance + added)
    cosine = np.sqrt(rest * (1 + share))
    angle = np.arctan2(share, cosine)
    if form == codes.ERF:
        after, slopes = np.divide(angle, share, out=np.ones_like(share), where=share > 0), 1 / cosine
    else:
        after = 2 * share * rest / cosine + angle + math.pi / 2
        slopes = angle + math.pi / 2 + share / cosine * (2 * rest + rest / (1 + share))
    return [size / np.sqrt(after), np.sqrt(share), rest, slope / np.sqrt(slopes)]

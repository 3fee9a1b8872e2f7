"""A program's operations in torch, on any device, in float64.

A value is over (pair down, pair across, kind, row, column). If each row has its own partner, there is one column.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gmdist.network.derivative import derivative
from gmdist.theory.kernels.cpu_loops import SAME
from gmdist.theory.kernels.duals import correlation_after
from gmdist.theory.kernels.layered.axes import PADDING, AxisMap, Pairs, Slide
from gmdist.theory.kernels.layered.demand import Frame, entries, equal_positions, every_pair, frame_read
from gmdist.theory.kernels.layered.program import Activate, Add, Attend, Gram, Linear, Normalise, Operation, Program
from gmdist.theory.kernels.layered.scales import LEAST_VARIANCE, ActivationScales, Scales


class TorchPass:
    """One pass through a program, for every row with every column, or if `paired` for row i with column i."""

    def __init__(
        self,
        program: Program,
        frames: Mapping[int, Frame],
        kinds: int,
        rows: Scales,
        columns: Scales,
        *,
        paired: bool = False,
    ) -> None:
        self._program, self._frames, self._kinds = program, frames, kinds
        self._rows, self._columns, self._is_paired = rows, columns, paired
        self._values: dict[int, Tensor] = {}
        self._are_equal = rows.names[:, None] == self._as_column(columns.names)

    def outputs(self, gram: Tensor | None = None) -> Tensor:
        """Over (output and its pairs, kind, row, column), in true units. `gram` replaces the first value."""
        found = {}
        for index in self._frames:
            self.step(index, None if index else gram)
            if index in self._program.outputs:
                found[index] = self._values[index].flatten(0, 1)
        units = self._outer(self._rows.units.T, self._columns.units.T)
        return torch.cat([found[index] for index in self._program.outputs]).mul_(units[:, None])

    def step(self, index: int, given: Tensor | None = None) -> None:
        """Apply one operation if its result is needed and not `given`, and forget what no later one reads."""
        operation = self._program.operations[index]
        if given is not None:
            self._values[index] = given
        elif index in self._frames:
            frame, own, other = self._frames[index], self._rows.of[index], self._columns.of[index]
            sources = [self.read(source, frame_read(operation, frame)) for source in operation.sources]
            self._values[index] = self._apply(operation, frame, sources, own, other)
        for source in operation.sources:
            if self._program.last_uses[source] == index:
                self._values.pop(source, None)

    def read(self, index: int, frame: Frame) -> Tensor:
        return _restricted(self._values[index], self._frames[index], frame)

    def _apply(
        self, operation: Operation, frame: Frame, sources: Sequence[Tensor], own: Tensor, other: Tensor
    ) -> Tensor:
        if isinstance(operation, Gram):
            kernel = self._gram(frame, own, other)[:, :, None]
            return functional.pad(kernel, [0, 0, 0, 0, 0, self._kinds - 1])
        if isinstance(operation, Linear):
            return self._linear(operation, frame, sources[0], self._outer(own, other))
        if isinstance(operation, Add):
            first, second = self._outer(own, other)
            return (sources[0] * first).addcmul_(sources[1], second)
        if isinstance(operation, Attend):
            return self._attend(operation, frame, sources[0], own, other)
        if isinstance(operation, Normalise):
            p, q = self._at_pairs(frame, own, other)
            return (sources[0] * p[:, :, None]).mul_(q[:, :, None])
        assert isinstance(operation, Activate)
        sides = (ActivationScales(operation.activation, each) for each in (own, other))
        return self._activate(operation, frame, sources[0], *sides)

    def _as_column(self, values: Tensor) -> Tensor:
        """From a last axis of inputs."""
        return values[..., None] if self._is_paired else values[..., None, :]

    def _outer(self, own: Tensor, other: Tensor) -> Tensor:
        """From (input, factor) to (factor, row, column)."""
        return own.T[..., None] * self._as_column(other.T)

    def _at_pairs(self, frame: Frame, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """From (input, position) to (pair down, pair across, row, column)."""
        (p0, q0), (p1, q1) = (_positions(pairs, own.device) for pairs in frame)
        width = frame[1].length
        p, q = own.T.contiguous()[p0[:, None] * width + p1], other.T.contiguous()[q0[:, None] * width + q1]
        return p[..., None], self._as_column(q)

    def _gram(self, frame: Frame, own: Tensor, other: Tensor) -> Tensor:
        column = "r" if self._is_paired else "c"
        pair, lengths = "r" + column.strip("r"), (own.shape[1], own.shape[2])
        (p0, q0), (p1, q1) = (_positions(pairs, own.device) for pairs in frame)
        if 4 * entries(frame) >= entries(every_pair(lengths)):  # then one product of matrices is quicker
            whole = torch.einsum(f"rijk,{column}mnk->imjn{pair}", own, other)
            kernel = whole[p0, q0][:, p1, q1]
        else:  # as many channels at a time as keep the copies no larger than the inputs, or than the result
            at_once = max(1, own[0].numel() // entries(frame))
            parts = zip(own.split(at_once, 3), other.split(at_once, 3), strict=True)
            products = (
                torch.einsum(f"rijk,{column}ijk->ij{pair}", a[:, p0][:, :, p1], b[:, q0][:, :, q1]) for a, b in parts
            )
            kernel = sum(products, start=next(products))
        return kernel[..., None] if self._is_paired else kernel

    def _linear(self, operation: Linear, frame: Frame, source: Tensor, factors: Tensor) -> Tensor:
        weight, bias, bias_gain = factors
        for axis_map, new, old in zip(operation.maps or (), frame, frame_read(operation, frame), strict=False):
            source = _summed(source, axis_map, new, old).transpose(0, 1)
        result = source * weight
        if self._kinds == 2 and (operation.gain or operation.bias_gain):
            result[:, :, 1].add_(result[:, :, 0], alpha=operation.gain / operation.weight).add_(bias_gain)
        if operation.bias:
            result[:, :, 0].add_(bias)
        return result

    def _activate(
        self, operation: Activate, frame: Frame, source: Tensor, own: ActivationScales, other: ActivationScales
    ) -> Tensor:
        is_own_pass = self._is_paired and self._rows is self._columns and self._kinds == 1
        if is_own_pass and frame == equal_positions(operation.lengths):
            return own.size.square_().T.reshape(source.shape)

        def times(values: Tensor, factor: Tensor, other_factor: Tensor) -> Tensor:
            p, q = self._at_pairs(frame, factor, other_factor)
            return (values * p).mul_(q)

        c = times(source[:, :, 0], own.inverse, other.inverse)
        c.add_(functional.hardshrink(c, 1 - SAME)).clamp_(-1, 1)  # those within SAME of ±1 become ±1
        if all(0 in pairs.offsets for pairs in frame):  # and so does an input's with itself, whatever the rounding
            equal_places = c[frame[0].equal_positions, frame[1].equal_positions]
            equal_places.masked_fill_(self._are_equal & (equal_places > 0.5), 1)
        result, (p, q) = torch.zeros_like(source), self._at_pairs(frame, own.variance, other.variance)
        result[:, :, 0] = times(correlation_after(operation.activation, c, p, q), own.size, other.size)
        if self._kinds == 2 and (slopes := derivative(operation.activation)):
            after = correlation_after(slopes, c, p.clamp(min=LEAST_VARIANCE), q.clamp(min=LEAST_VARIANCE))
            result[:, :, 1] = times(after, own.slope, other.slope).mul_(source[:, :, 1])
        return result

    def _attend(self, operation: Attend, frame: Frame, source: Tensor, own: Tensor, other: Tensor) -> Tensor:
        mixed = (
            own[:, None] @ as_matrices(source, operation.lengths) @ (other[:, None] if self._is_paired else other).mT
        )
        (p0, q0), (p1, q1) = (_positions(pairs, own.device) for pairs in frame)
        by_axis = mixed.unflatten(4, operation.lengths).unflatten(3, operation.lengths).permute(3, 5, 4, 6, 0, 1, 2)
        return by_axis[p0, q0][:, p1, q1]


def as_matrices(value: Tensor, lengths: tuple[int, int]) -> Tensor:
    """From a value at every pair to (kind, row, column, position, position)."""
    down, across = (_grid(length, value.device) for length in lengths)
    return value[down][:, :, across].permute(4, 5, 6, 0, 2, 1, 3).flatten(5, 6).flatten(3, 4)


def _restricted(value: Tensor, held: Frame, wanted: Frame) -> Tensor:
    for axis, (old, new) in enumerate(zip(held, wanted, strict=True)):
        if old != new:
            value = value.index_select(axis, _bags(Slide(old.length), new, old, value.device)[0])
    return value


def _summed(value: Tensor, axis_map: AxisMap, new: Pairs, old: Pairs) -> Tensor:
    """The sums over a map's taps, along the first axis."""
    if axis_map == Slide(old.length):
        return value
    indices, starts = _bags(axis_map, new, old, value.device)
    sums = functional.embedding_bag(indices, value.reshape(len(value), -1), starts, mode="sum")
    return sums.view(len(new), *value.shape[1:])


@lru_cache(maxsize=32)
def _bags(axis_map: AxisMap, new: Pairs, old: Pairs, device: torch.device) -> tuple[Tensor, Tensor]:
    """The old pairs that are read, and where those of each new pair start."""
    table = axis_map.table(new, old)
    counts = (table != PADDING).sum(axis=1, dtype=np.int32)
    starts = np.cumsum(counts, dtype=np.int32) - counts
    return torch.from_numpy(table[table != PADDING]).to(device), torch.from_numpy(starts).to(device)


@lru_cache(maxsize=32)
def _positions(pairs: Pairs, device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(pairs.positions())).to(device)


@lru_cache(maxsize=8)
def _grid(length: int, device: torch.device) -> Tensor:
    """Over (p, q): where that pair lies among all."""
    return torch.from_numpy(Pairs.every(length).index(*np.indices((length, length)))).to(device)

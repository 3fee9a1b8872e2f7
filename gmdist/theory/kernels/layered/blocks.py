"""A program over any number of inputs, in blocks of bounded memory."""

import math
from collections.abc import Iterator
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from gmdist.errors import GmdistError
from gmdist.runtime.lanes import LANES
from gmdist.runtime.memory import reuse_freed_arrays
from gmdist.runtime.progress import Advance, no_progress
from gmdist.theory.kernels import hermite
from gmdist.theory.kernels.layered.cpu.engine import Engine
from gmdist.theory.kernels.layered.cpu.packing import Packing
from gmdist.theory.kernels.layered.demand import entries, frames_between_inputs
from gmdist.theory.kernels.layered.in_torch import TorchPass
from gmdist.theory.kernels.layered.measure import measure
from gmdist.theory.kernels.layered.precision import float32_will_do
from gmdist.theory.kernels.layered.program import Program
from gmdist.theory.kernels.layered.scales import Scales, count_scales

#: The most bytes for the scales of one side of a block, for those packed, and for a block's results.
_SCALES_BYTES, _PACKED_BYTES, _RESULT_BYTES = 6e7, 8e7, 4e7
#: The entries of one value in torch, which holds about ten at once.
_ENTRIES_ON_CPU, _ENTRIES_ON_CARD = 2**19, 2**25
#: A pair is done again, by integrals, if a series may be out by this share.
_TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): hermite.TOLERANCE}
_FLOAT64 = np.dtype(np.float64)


def spans(rows: int, columns: int | None, side: int) -> Iterator[tuple[slice, slice | None]]:
    """Blocks, row by row. With no `columns` they end at the diagonal, and the block there has None for its columns."""
    for top in range(0, rows, side):
        down = slice(top, min(top + side, rows))
        for left in range(0, top if columns is None else columns, side):
            yield down, slice(left, min(left + side, columns or rows))
        if columns is None:
            yield down, None


def _within(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _whole_lanes(count: float) -> int:
    return int(count) // LANES * LANES or max(int(count), 1)


def _names(*sides: np.ndarray) -> list[np.ndarray]:
    """A whole number for each input, the same for equal inputs only."""
    known: dict[bytes, int] = {}
    digests = ((blake2b((row + 0.0).tobytes()).digest() for row in x) for x in sides)  # the sum makes −0.0 into 0.0
    return [np.array([known.setdefault(digest, len(known)) for digest in each]) for each in digests]


class Blocks:
    """It gives the last `kinds` of a program's kernels, in float64, over (output, kind, *pairs)."""

    def __init__(
        self, program: Program, kinds: int, dtype: np.dtype, device: str, threads: int, advance: Advance
    ) -> None:
        self._program, self._kinds, self._dtype, self._device = program, kinds, dtype, device
        reuse_freed_arrays()
        self._threads, self._advance, self._frames = threads, advance, frames_between_inputs(program)
        numbers = sum(count_scales(program.operations[index]) for index in self._frames)
        by_results = math.sqrt(_RESULT_BYTES / 8 / len(program.outputs) / kinds)
        self._side = _whole_lanes(max(min(_SCALES_BYTES / 8 / numbers, by_results), 4))
        most_entries = _ENTRIES_ON_CPU if device == "cpu" else _ENTRIES_ON_CARD
        self._pairs_in_torch = max(1, most_entries // program.kinds // max(map(entries, set(self._frames.values()))))

    def between(self, x1: np.ndarray, x2: np.ndarray | None) -> Iterator[tuple[slice, slice, Any]]:
        """The rows, the columns and the values of each block. With no `x2`, those up to the diagonal.

        Values are NumPy arrays on the CPU, and tensors elsewhere.
        """
        measured, others = None, x1 if x2 is None else x2
        names = _names(x1) * 2 if x2 is None else _names(x1, x2)
        for down, across in spans(len(x1), None if x2 is None else len(x2), self._side):
            if down != measured:
                rows, measured = self._measure(x1[down], names[0][down]), down
            columns = across and self._measure(others[across], names[1][across])
            for some_rows, some_columns, values in self._block(rows, columns):
                yield _within(down, some_rows), _within(across or down, some_columns), values

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        """Each input with itself."""
        parts = (x[start : start + self._side] for start in range(0, len(x), self._side))
        values = [self._diagonal(self._measure(part, np.arange(len(part)))).cpu().numpy() for part in parts]
        return self._checked(np.concatenate(values, axis=2))

    def _measure(self, x: np.ndarray, names: np.ndarray) -> Scales:
        compiled = partial(_own_pool, self._threads) if self._device == "cpu" else None
        return measure(self._program, x, names, self._device, compiled)

    def _engine(self, sides: list[Scales]) -> tuple[Engine | None, int]:
        """The compiled engine if it can do these inputs, and how many inputs a side to do at once."""
        if self._device == "cpu":
            will_do = self._dtype == _FLOAT64 or all(float32_will_do(self._program, side) for side in sides)
            dtype = self._dtype if will_do else _FLOAT64
            packing = Packing(self._program, sides, dtype)
            at_once = _PACKED_BYTES / packing.size / dtype.itemsize
            if packing.is_possible and at_once >= LANES / 2:
                return Engine(self._program, packing, self._kinds, self._threads), _whole_lanes(max(at_once, LANES))
        return None, math.isqrt(self._pairs_in_torch)

    def _block(self, rows: Scales, columns: Scales | None) -> Iterator[tuple[slice, slice, Any]]:
        engine, side = self._engine([rows] if columns is None else [rows, columns])
        for down, across in spans(len(rows), None if columns is None else len(columns), side):
            own, others = rows[down], (columns or rows)[across or down]
            if engine is None:
                values: Any = self._in_torch(own, others)
                values = values.numpy() if self._device == "cpu" else values
                self._advance(len(own) * (len(others) if across else (len(own) + 1) / 2))
            else:
                values, bounds = engine.block(own, across and others, self._advance)
                is_doubtful = bounds > _TOLERANCE[self._dtype]
                i, j = np.nonzero(is_doubtful if across else np.tril(is_doubtful))
                if len(i):  # torch integrates the entries at which a series has not converged
                    values[:, :, i, j] = self._pairs(own, torch.from_numpy(i), others, torch.from_numpy(j)).numpy()
            yield down, across or down, self._checked(values if across else _mirrored(values))

    def _diagonal(self, scales: Scales) -> torch.Tensor:
        engine, side = self._engine([scales])
        if engine is None:
            every = torch.arange(len(scales), device=self._device)
            self._advance(len(scales))
            return self._pairs(scales, every, scales, every)
        parts = [engine.diagonal(scales[at : at + side], self._advance) for at in range(0, len(scales), side)]
        values, bounds = (torch.from_numpy(np.concatenate(each, axis=-1)) for each in zip(*parts, strict=True))
        (doubtful,) = (bounds > _TOLERANCE[self._dtype]).nonzero(as_tuple=True)
        if len(doubtful):
            values[:, :, doubtful] = self._pairs(scales, doubtful, scales, doubtful)
        return values

    def _in_torch(self, rows: Scales, columns: Scales, *, paired: bool = False) -> torch.Tensor:
        one_pass = TorchPass(self._program, self._frames, self._program.kinds, rows, columns, paired=paired)
        return one_pass.outputs()[:, -self._kinds :]

    def _pairs(self, rows: Scales, i: torch.Tensor, columns: Scales, j: torch.Tensor) -> torch.Tensor:
        parts = zip(i.split(self._pairs_in_torch), j.split(self._pairs_in_torch), strict=True)
        return torch.cat([self._in_torch(rows[a], columns[b], paired=True)[..., 0] for a, b in parts], 2)

    def _checked(self, values: Any) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            if math.isfinite(values.sum()):
                return values
        way_out = "use dtype='float64'" if self._dtype == np.float32 else "lower the depth, or weight_variance"
        raise GmdistError(f"network: the kernel leaves {self._dtype}'s range; {way_out}")


def _own_pool(threads: int, program: Program, scales: Scales) -> torch.Tensor:
    return Blocks(program, 1, _FLOAT64, "cpu", threads, no_progress)._diagonal(scales)


def _mirrored(values: Any) -> Any:
    """With the lower half of each matrix in its upper half too."""
    if isinstance(values, torch.Tensor):
        return values.tril() + values.tril(-1).mT
    return np.where(np.tri(values.shape[-1], dtype=bool), values, values.mT)

"""A program over any number of inputs, in blocks of bounded memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gmdist.errors import GmdistError
from gmdist.runtime.lanes import LANES
from gmdist.runtime.progress import Advance
from gmdist.theory.kernels import hermite
from gmdist.theory.kernels.layered.cpu.engine import Engine
from gmdist.theory.kernels.layered.cpu.packing import Packing
from gmdist.theory.kernels.layered.demand import entries, frames_between_inputs
from gmdist.theory.kernels.layered.in_torch import TorchPass
from gmdist.theory.kernels.layered.program import Program
from gmdist.theory.kernels.layered.scales import Scales, count_scales, measure

#: The most bytes for the scales of one side of a block, for those packed, and for a block's results.
_SCALES_BYTES, _PACKED_BYTES, _RESULT_BYTES = 8e7, 6e7, 3e7
#: The entries of one value in torch, which holds about ten at once.
_ENTRIES_ON_CPU, _ENTRIES_ON_CARD = 2**19, 2**25
#: A pair is done again, by integrals, if a series may be out by this share.
_TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): hermite.TOLERANCE}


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


class Blocks:
    """Values are in float64, over (output, kind, *pairs): NumPy arrays on the CPU, and tensors elsewhere."""

    def __init__(self, program: Program, dtype: np.dtype, device: str, threads: int, advance: Advance) -> None:
        self._program, self._dtype, self._device, self._threads = program, dtype, device, threads
        self._advance, self._frames = advance, frames_between_inputs(program)
        numbers = sum(count_scales(program.operations[index]) for index in self._frames)
        by_results = math.sqrt(_RESULT_BYTES / 8 / len(program.outputs) / program.kinds)
        self._side = _whole_lanes(max(min(_SCALES_BYTES / 8 / numbers, by_results), 4))
        most_entries = _ENTRIES_ON_CPU if device == "cpu" else _ENTRIES_ON_CARD
        self._pairs_in_torch = max(1, most_entries // program.kinds // max(map(entries, self._frames.values())))

    def between(self, x1: np.ndarray, x2: np.ndarray | None) -> Iterator[tuple[slice, slice, Any]]:
        """The rows, the columns and the values of each block. With no `x2`, those up to the diagonal."""
        measured = None
        for down, across in spans(len(x1), None if x2 is None else len(x2), self._side):
            if down != measured:
                rows, measured = measure(self._program, x1[down], self._device), down
            columns = across and measure(self._program, (x1 if x2 is None else x2)[across], self._device)
            for some_rows, some_columns, values in self._block(rows, columns):
                yield _within(down, some_rows), _within(across or down, some_columns), values

    def _engine(self, sides: list[Scales]) -> tuple[Engine | None, int]:
        """The compiled engine if it can do these inputs, and how many of them it takes at once."""
        if self._device == "cpu":
            packing = Packing(self._program, sides, self._dtype)
            at_once = _PACKED_BYTES / packing.size / self._dtype.itemsize
            if packing.is_possible and at_once >= LANES / 2:
                return Engine(self._program, packing, self._dtype, self._threads), _whole_lanes(max(at_once, LANES))
        return None, math.isqrt(self._pairs_in_torch)

    def _block(self, rows: Scales, columns: Scales | None) -> Iterator[tuple[slice, slice, Any]]:
        engine, side = self._engine([rows] if columns is None else [rows, columns])
        for down, across in spans(len(rows), None if columns is None else len(columns), side):
            own, others = rows[down], (columns or rows)[across or down]
            if engine is None:
                values = self._in_torch(own, others)
                self._advance(len(own) * (len(others) if across else (len(own) + 1) / 2))
            else:
                found, bounds = engine.block(own, across and others, self._advance)
                values, is_doubtful = torch.from_numpy(found), bounds > _TOLERANCE[self._dtype]
                self._redo(values, is_doubtful if across else np.tril(is_doubtful), own, others)
            values.mul_(own.units[:, None, :, None]).mul_(others.units[:, None, None, :])
            if across is None:
                values = values.tril() + values.tril(-1).mT
            yield down, across or down, self._checked(values)

    def _in_torch(self, rows: Scales, columns: Scales) -> torch.Tensor:
        return TorchPass(self._program, self._frames, self._program.kinds, rows.of, columns.of).outputs()

    def _redo(self, values: torch.Tensor, is_doubtful: np.ndarray, rows: Scales, columns: Scales) -> None:
        """Torch integrates the entries at which a series has not converged."""
        every_i, every_j = is_doubtful.nonzero()
        for start in range(0, len(every_i), self._pairs_in_torch):
            i, j = (torch.from_numpy(each[start : start + self._pairs_in_torch]) for each in (every_i, every_j))
            values[:, :, i, j] = self._paired_in_torch(rows[i], columns[j])

    def _paired_in_torch(self, rows: Scales, columns: Scales) -> torch.Tensor:
        one_pass = TorchPass(self._program, self._frames, self._program.kinds, rows.of, columns.of, paired=True)
        return one_pass.outputs()[..., 0]

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        """Each input with itself, always as a NumPy array."""
        parts = []
        for start in range(0, len(x), self._side):
            scales = measure(self._program, x[start : start + self._side], self._device)
            engine, side = self._engine([scales])
            for first in range(0, len(scales), side):
                rows = scales[first : first + side]
                values, bounds = engine.diagonal(rows, self._advance) if engine else (None, None)
                if values is None or (bounds > _TOLERANCE[self._dtype]).any():
                    each = (rows[at : at + self._pairs_in_torch] for at in range(0, len(rows), self._pairs_in_torch))
                    values = torch.cat([self._paired_in_torch(some, some) for some in each], 2).cpu()
                    self._advance(0 if engine else len(rows))
                units = rows.units.cpu()[:, None]
                parts.append(self._checked(torch.as_tensor(values) * units * units))
        return np.concatenate(parts, axis=2)

    def _checked(self, values: torch.Tensor) -> Any:
        if not values.isfinite().all():
            way_out = "use dtype='float64'" if self._dtype == np.float32 else "lower the depth, or weight_variance"
            raise GmdistError(f"network: the kernel leaves {self._dtype}'s range; {way_out}")
        return values.numpy() if values.device.type == "cpu" else values

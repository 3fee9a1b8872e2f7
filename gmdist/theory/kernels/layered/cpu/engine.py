"""Blocks of pairs of inputs, dealt out to the lanes and the threads of the compiled loop."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from gmdist.runtime.lanes import LANES
from gmdist.runtime.memory import require_memory
from gmdist.runtime.progress import Advance
from gmdist.runtime.threads import in_threads
from gmdist.theory.kernels.layered.cost import seconds_per_pair
from gmdist.theory.kernels.layered.cpu import machine
from gmdist.theory.kernels.layered.cpu.packing import Packing
from gmdist.theory.kernels.layered.cpu.schedule import schedule
from gmdist.theory.kernels.layered.program import Program
from gmdist.theory.kernels.layered.scales import Scales

#: The most that the threads' arenas take together, unless one alone is larger.
_ARENA_BYTES = 3e8
#: Of one call of the compiled loop, which an interrupt must wait for.
_SECONDS_A_CALL = 0.05
#: About what it takes to copy one of an input's numbers into a lane.
_SECONDS_A_COPY = 2e-9


class Engine:
    """Results are over (output, kind, *pairs), in the inputs' own units. Each comes with a bound on the series' errors."""

    def __init__(self, program: Program, packing: Packing, dtype: np.dtype, threads: int) -> None:
        self._code, self._packing, self._dtype = schedule(program), packing, dtype
        self._shape = len(program.outputs), program.kinds
        self._seconds = seconds_per_pair(program)
        self._arena_size = self._code.to_ntk * program.kinds * LANES
        arena_bytes = self._arena_size * dtype.itemsize
        require_memory(
            "inputs", arena_bytes, "one pair of them", "use smaller ones, float32, or a stride before the pool"
        )
        self._threads = max(1, min(threads, int(_ARENA_BYTES // arena_bytes)))
        self._local = threading.local()

    def _run(self, rows: np.ndarray, is_one_row: bool, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Over (output, kind, row, lane), and (row, lane)."""
        if not hasattr(self._local, "arena"):
            self._local.arena = _aligned(self._arena_size, self._dtype)
        out, bounds = np.empty((len(rows), *self._shape, LANES), self._dtype), np.empty((len(rows), LANES), self._dtype)
        machine.run(self._code, self._packing.layouts, rows, is_one_row, columns, self._local.arena, out, bounds)
        return np.moveaxis(out, 0, 2), bounds

    def block(self, rows: Scales, columns: Scales | None, advance: Advance) -> tuple[np.ndarray, np.ndarray]:
        """Every row with every column. With no `columns`, only the lower triangle of the rows' own block is sure."""
        own = self._packing.rows(rows)
        others = own if columns is None else self._packing.rows(columns)
        out, bounds = np.zeros((*self._shape, len(own), len(others))), np.zeros((len(own), len(others)), self._dtype)
        is_left = np.tri(len(own), dtype=bool) if columns is None else np.ones(bounds.shape, bool)
        # One row against 16 columns is the quickest. Pairs that would leave lanes idle are gathered, if that pays.
        gathers = self._seconds > 4 * _SECONDS_A_COPY * self._packing.size
        rows_a_call = max(1, int(_SECONDS_A_CALL / (self._seconds * LANES)))

        def against(across: slice, top: int, bottom: int) -> None:
            lanes, width = _in_lanes(others[across]), len(others[across])
            for start in range(top, bottom, rows_a_call):
                down = slice(start, min(start + rows_a_call, bottom))
                values, errors = self._run(own[down], True, lanes)
                out[:, :, down, across], bounds[down, across] = values[..., :width], errors[:, :width]
                advance(errors[:, :width].size)

        def gathered(i: np.ndarray, j: np.ndarray) -> None:
            values, errors = self._run(_in_lanes(own[i])[None], False, _in_lanes(others[j]))
            out[:, :, i, j], bounds[i, j] = values[:, :, 0, : len(i)], errors[0, : len(i)]
            advance(len(i))

        jobs: list[Callable[[], None]] = []
        for left in range(0, len(others) - (LANES - 1 if gathers else 0), LANES):
            across, top = slice(left, left + LANES), left + (LANES - 1 if gathers else 0) if columns is None else 0
            step = 4 * rows_a_call
            jobs += [partial(against, across, each, min(each + step, len(own))) for each in range(top, len(own), step)]
            is_left[top:, across] = False
        i, j = is_left.nonzero()
        jobs += [partial(gathered, i[at : at + LANES], j[at : at + LANES]) for at in range(0, len(i), LANES)]
        in_threads(lambda job: job(), jobs, self._threads)
        return out, bounds

    def diagonal(self, rows: Scales, advance: Advance) -> tuple[np.ndarray, np.ndarray]:
        """Each row with itself."""
        own = self._packing.rows(rows)
        out, bounds = np.zeros((*self._shape, len(own))), np.zeros(len(own))

        def some(start: int) -> None:
            inputs = slice(start, start + LANES)
            lanes, count = _in_lanes(own[inputs]), len(own[inputs])
            values, errors = self._run(lanes[None], False, lanes)
            out[:, :, inputs], bounds[inputs] = values[:, :, 0, :count], errors[0, :count]
            advance(count)

        in_threads(some, range(0, len(own), LANES), self._threads)
        return out, bounds


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a line of the cache, so that no vector straddles two."""
    spare = np.zeros(size + 64, dtype)
    return spare[-spare.ctypes.data % 64 // dtype.itemsize :][:size]


def _in_lanes(packed: np.ndarray) -> np.ndarray:
    """From (input, number) to (number, lane), flat. Lanes with no input hold zeros."""
    lanes = _aligned(packed.shape[1] * LANES, packed.dtype)
    lanes.reshape(-1, LANES)[:, : len(packed)] = packed.T
    return lanes

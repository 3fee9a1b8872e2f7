"""The shortcut for any dense layers, at many inputs of one norm: tables of their kernels by the angle."""

from functools import lru_cache, partial

import numpy as np
import torch

from gmdist.runtime.progress import Advance
from gmdist.theory.kernels import angles
from gmdist.theory.kernels.layered.demand import frames_between_inputs
from gmdist.theory.kernels.layered.in_torch import TorchPass
from gmdist.theory.kernels.layered.measure import measure
from gmdist.theory.kernels.layered.program import Gram, Program

#: The tables pay from about this many entries.
_LEAST_ENTRIES = 1_000_000
#: A table that misses more of its intervals than this, as a chaotic network's does, is slower than none.
_MOST_MISSED = 0.02


def fill_by_angle(
    out: np.ndarray, program: Program, x1: np.ndarray, x2: np.ndarray | None, threads: int, advance: Advance
) -> bool:
    """Whether the shortcut applies. If it does, `out` is filled, over (output, last kinds, row, column)."""
    gram = program.operations[0]
    has_one_gram = sum(isinstance(each, Gram) for each in program.operations) == 1
    if not (program.is_flat and has_one_gram and len(out) == 1 and out[0, 0].size >= _LEAST_ENTRIES):
        return False
    assert isinstance(gram, Gram)
    if gram.before:
        return False
    sides = [angles.directions_and_powers(x.reshape(len(x), -1)) for x in (x1, x2) if x is not None]
    powers = np.concatenate([each for _, each in sides])
    if not angles.are_equal(powers):
        return False
    targets = []
    for kind, matrix in enumerate(out[0], start=program.kinds - out.shape[1]):
        variance, table = _table(program, kind, float(powers[0]))
        if table is None:
            return False
        at_cosines = partial(_correlations, program, kind, float(powers[0]))
        variances = (np.full(length, variance) for length in matrix.shape)
        targets.append(angles.Target(matrix, partial(_look_up, table, at_cosines), *variances))
    angles.fill_from_cosines(targets, sides[0][0], None if x2 is None else sides[1][0], threads, advance)
    return True


def _look_up(table: np.ndarray, at_cosines: angles.AtCosines, c: np.ndarray, down: slice, across: slice) -> None:
    angles.look_up(c, table, at_cosines)


@lru_cache(maxsize=16)
def _table(program: Program, kind: int, power: float) -> tuple[float, np.ndarray | None]:
    """The kernel's diagonal, and the table if it is of use."""
    variance = float(_values(program, kind, power, np.ones(1))[0])
    if not 0 < variance < np.inf:
        return variance, None
    table = angles.angle_table(partial(_correlations, program, kind, power))
    return variance, table if np.isnan(table[:, 0]).mean() <= _MOST_MISSED else None


def _correlations(program: Program, kind: int, power: float, cosines: np.ndarray) -> np.ndarray:
    values = _values(program, kind, power, np.r_[1.0, cosines.ravel()])
    return (values[1:] / values[0]).reshape(cosines.shape)


def _values(program: Program, kind: int, power: float, cosines: np.ndarray) -> np.ndarray:
    """The kernel between inputs of this mean square. In the units of a pass, their Gram matrix is the cosine."""
    gram = program.operations[0]
    assert isinstance(gram, Gram)
    two = measure(program, np.full((2, gram.channels), power**0.5), np.arange(2), "cpu", None)
    given = torch.zeros(1, 1, program.kinds, 1, len(cosines), dtype=torch.float64)
    given[0, 0, 0, 0] = torch.from_numpy(cosines)
    one_pass = TorchPass(program, frames_between_inputs(program), program.kinds, two[:1], two[1:])
    return one_pass.outputs(gram=given)[0, kind, 0].numpy()

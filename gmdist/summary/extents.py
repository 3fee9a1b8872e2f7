"""The first pass: the location and scale of every column of the draws. The second pass adds up in those units."""

from collections.abc import Iterable

import numpy as np

from gmdist.sampling.observables import OBSERVABLES
from gmdist.stats.moments import Extent
from gmdist.stats.reduction import Statistic
from gmdist.summary.declaration import PER_INPUT, PER_LAYER, PER_UNIT
from gmdist.summary.sections import Draws, Pass, whole_pass

#: For each input and observable, the extent of each unit or layer, or of its one column.
Extents = list[dict[str, list[Extent]]]


def extents_pass(names: Iterable[str]) -> Pass[Extents]:
    """Of those among these observables that are one number at each site."""
    at_sites = [name for name in names if OBSERVABLES[name].dims in (PER_INPUT, PER_UNIT, PER_LAYER)]

    def add_up(draws: Draws, start: int) -> Extents:
        inputs = range(draws["output"].shape[1])
        return [{name: _of_columns(columns_at(draws[name], index)) for name in at_sites} for index in inputs]

    return whole_pass(at_sites, Statistic(add_up, lambda total: total))


def columns_at(values: np.ndarray, input_index: int) -> np.ndarray:
    """An observable at one input, over (sample, column), whether or not it has units or layers."""
    return values[:, input_index].reshape(len(values), -1)


def for_kernels(column: np.ndarray) -> np.ndarray:
    """In the one layout for which the kernels are compiled."""
    return np.require(column, np.float64, ["C", "W"])


def _of_columns(columns: np.ndarray) -> list[Extent]:
    return [Extent.of(for_kernels(column)) for column in columns.T]

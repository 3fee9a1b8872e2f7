"""The first pass: the location and scale of every column of the draws. The second pass adds up in those units."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np

from gmdist.sampling.observables import OBSERVABLES
from gmdist.stats.moments import Extent
from gmdist.stats.reduction import Statistic
from gmdist.summary.declaration import DECLARED, PER_INPUT, PER_LAYER, PER_UNIT, OverPairs, on_the_diagonal
from gmdist.summary.pairs import KernelExtent
from gmdist.summary.sections import Draws, Pass, whole_pass

#: For each input and observable, the extent of each unit or layer, or of its one column.
Extents = list[dict[str, list[Extent]]]


class FirstPass(NamedTuple):
    at_sites: Extents
    of_kernels: dict[str, KernelExtent]


def extents_pass(names: Collection[str]) -> Pass[FirstPass]:
    """Of those among these observables that are one number at each site, and of the kernels that have statistics."""
    with_statistics = {each.observable for each in DECLARED.values() if isinstance(each, OverPairs)}
    kernels = [name for name in names if name in with_statistics]
    numbers = [name for name in names if OBSERVABLES[name].dims in (PER_INPUT, PER_UNIT, PER_LAYER)]

    def add_up(draws: Draws, start: int) -> FirstPass:
        inputs = range(draws["output"].shape[1])
        values = {name: draws[name] for name in numbers} | {name: draws[name][:, inputs, inputs] for name in kernels}
        return FirstPass(
            [{name: _of_columns(columns_at(each, index)) for name, each in values.items()} for index in inputs],
            {name: KernelExtent.of(draws[name]) for name in kernels},
        )

    return whole_pass([*numbers, *kernels], Statistic(add_up, lambda total: total))


@cache
def dims_at_a_site(observable: str) -> tuple[str, ...]:
    return on_the_diagonal(OBSERVABLES[observable].dims)


def columns_at(values: np.ndarray, input_index: int) -> np.ndarray:
    """An observable at one input, over (sample, column), whether or not it has units or layers."""
    return values[:, input_index].reshape(len(values), -1)


def for_kernels(column: np.ndarray) -> np.ndarray:
    """In the one layout for which the kernels are compiled."""
    return np.require(column, np.float64, ["C", "W"])


def _of_columns(columns: np.ndarray) -> list[Extent]:
    return [Extent.of(for_kernels(column)) for column in columns.T]

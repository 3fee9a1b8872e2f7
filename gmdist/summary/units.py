"""Statistics of outputs alone, over (sample, input[, unit]): those of each unit, side by side."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network.inputs import MAX_INPUTS
from gmdist.stats.reduction import Statistic, combined
from gmdist.summary.cell import statistics
from gmdist.summary.result import CellResult
from gmdist.summary.sums import EXTENTS, Draws, Extents

MAX_COLUMNS = 2048


def check_columns(shape: tuple[int, ...]) -> int:
    """The number of units in outputs of shape (input[, unit]), if they are few enough to summarise."""
    if math.prod(shape) > MAX_COLUMNS or shape[0] * math.prod(shape) > MAX_INPUTS**2:
        raise GmdistError(
            f"output: its shape {shape} over inputs and units is past the limit of {MAX_COLUMNS:,} values "
            f"and {MAX_INPUTS**2:,} covariances; use fewer inputs, or return fewer units"
        )
    return math.prod(shape[1:])


def _of_unit(statistic: Statistic[Draws, Any], unit: int) -> Statistic[Draws, Any]:
    def summarise(draws: Draws, start: int) -> Any:
        return statistic.summarise({"output": np.atleast_3d(draws["output"])[:, :, unit]}, start)

    return replace(statistic, summarise=summarise)


def unit_extents(units: int) -> Statistic[Draws, list[Extents]]:
    return combined([_of_unit(EXTENTS, unit) for unit in range(units)], list)


def unit_statistics(extents: list[Extents]) -> Statistic[Draws, CellResult]:
    def stacked(results: list[CellResult]) -> CellResult:
        values = {name: np.stack([each.values[name] for each in results], axis=1) for name in results[0].values}
        return replace(CellResult.union(results), values=values)

    return combined([_of_unit(statistics(None, each), unit) for unit, each in enumerate(extents)], stacked)

"""The two passes over the draws of a network or a module, each laid out in sections."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network.inputs import MAX_INPUTS, Inputs
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.observables import kept_sizes
from gmdist.stats.covariance import covariance_rows
from gmdist.stats.jackknife import BLOCKS
from gmdist.stats.reduction import Statistic, combined
from gmdist.summary.cell import statistics
from gmdist.summary.marks import covariance_marks
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Draws, Pass, Section, whole_pass
from gmdist.summary.sums import EXTENTS, Extents
from gmdist.summary.variables import JointSettings, has_units

MAX_COLUMNS = 2048
_INPUTS_PER_SECTION, _COVARIANCE_ROWS_PER_SECTION = 16, 64
#: Roughly what the bins and sums of one input take.
_SUMMARY_BYTES = 2.5e6


def _units(ensemble: Ensemble, shape: tuple[int, ...] | None) -> list[tuple[int, ...]]:
    return list(np.ndindex(tuple(kept_sizes(ensemble)["output"].values())[1:] if shape is None else shape[1:]))


def network_extents(ensemble: Ensemble, shape: tuple[int, ...] | None = None) -> Pass[list[Extents]]:
    def of_unit(unit: tuple[int, ...], draws: Draws, start: int) -> Extents:
        index: tuple[Any, ...] = (..., *unit)
        return EXTENTS.add_up({**draws, "output": draws["output"][index]}, start)

    units = [replace(EXTENTS, add_up=partial(of_unit, unit)) for unit in _units(ensemble, shape)]
    return whole_pass(kept_sizes(ensemble), combined(units, list))


def network_statistics(
    ensemble: Ensemble,
    extents: list[Extents],
    joint: JointSettings,
    separation_note: Callable[[], str],
    shape: tuple[int, ...] | None = None,
) -> Pass[CellResult]:
    """`separation_note` says whether rounding has lost the difference between two inputs."""
    by_unit = [_of_outputs(ensemble, each, unit) for unit, each in zip(_units(ensemble, shape), extents, strict=True)]
    sections, step = [section for each in by_unit for section in each], len(by_unit[0])
    if len(extents[0]) > 1:
        noted = Statistic[Draws, CellResult](lambda draws, start: 0, lambda _: CellResult(0, note=separation_note()))
        sections.append(Section({"output": (0,)}, lambda: noted))
    if len(extents[0]) > 1 and _units(ensemble, shape) == [()] and all(each["output"].finite for each in extents[0]):
        sections.append(Section({"output": ()}, partial(_against_nngp, ensemble, joint)))

    def stacked(results: list[CellResult]) -> CellResult:
        units = [_along_inputs(results[first : first + step]) for first in range(0, step * len(extents), step)]
        values = {
            name: np.stack([each.values[name] for each in units], axis=1) if has_units(name) else value
            for name, value in units[0].values.items()
        }
        rest = results[step * len(extents) :]
        values |= {name: value for each in rest for name, value in each.values.items()}
        return CellResult(units[0].n_samples, values, _notes(units + rest))

    return Pass(sections, stacked)


def check_columns(shape: tuple[int, ...]) -> None:
    """Refuse outputs of shape (input[, unit]) that are too many to summarise."""
    if math.prod(shape) > MAX_COLUMNS or shape[0] * math.prod(shape) > MAX_INPUTS**2:
        raise GmdistError(
            f"output: its shape {shape} over inputs and units is past the limit of {MAX_COLUMNS:,} values "
            f"and {MAX_INPUTS**2:,} covariances; use fewer inputs, or return fewer units"
        )


def module_extents(shape: tuple[int, ...]) -> Pass[list[Extents]]:
    """For outputs alone, of shape (input[, unit]): the extents of each unit."""

    def of_unit(unit: tuple[int, ...], draws: Draws, start: int) -> Extents:
        index: tuple[Any, ...] = (..., *unit)
        return EXTENTS.add_up({"output": draws["output"][index]}, start)

    units = [replace(EXTENTS, add_up=partial(of_unit, unit)) for unit in np.ndindex(shape[1:])]
    return whole_pass(["output"], combined(units, list))


def module_statistics(shape: tuple[int, ...], extents: list[Extents]) -> Pass[CellResult]:
    """The statistics of each unit, side by side on an axis after the inputs'."""
    by_unit = [_of_outputs(None, each, unit) for unit, each in zip(np.ndindex(shape[1:]), extents, strict=True)]
    step = len(by_unit[0])

    def stacked(results: list[CellResult]) -> CellResult:
        units = [_along_inputs(results[first : first + step]) for first in range(0, len(results), step)]
        values = {name: np.stack([each.values[name] for each in units], axis=1) for name in units[0].values}
        return CellResult(units[0].n_samples, values, _notes(units))

    return Pass([section for sections in by_unit for section in sections], stacked)


def _of_outputs(ensemble: Ensemble | None, extents: Extents, unit: tuple[int, ...]) -> list[Section]:
    """Sections for a few inputs each, then for a few rows each of their covariance."""
    names, count = tuple(kept_sizes(ensemble)) if ensemble else ("output",), len(extents)
    sections = []
    for some in _slices(count, _INPUTS_PER_SECTION):
        statistic = partial(statistics, _at_inputs(ensemble, some), extents[some])
        cut: dict[str, tuple[int | slice, ...]] = {**dict.fromkeys(names, (some,)), "output": (some, *unit)}
        sections.append(Section(cut, statistic, _SUMMARY_BYTES * len(extents[some])))
    for rows in _slices(count, _COVARIANCE_ROWS_PER_SECTION) if count > 1 else []:
        size = 8 * BLOCKS * len(extents[rows]) * count
        sections.append(Section({"output": (slice(None), *unit)}, partial(_covariance, ensemble, extents, rows), size))
    return sections


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, count, step)]


def _at_inputs(ensemble: Ensemble | None, some: slice) -> Ensemble | None:
    if ensemble is None or ensemble.inputs.rows is None or ensemble.inputs.count <= _INPUTS_PER_SECTION:
        return ensemble
    return replace(ensemble, inputs=Inputs(ensemble.inputs.rows[some]))


def _covariance(ensemble: Ensemble | None, extents: Extents, rows: slice) -> Statistic[Draws, CellResult]:
    outputs = [each["output"] for each in extents]
    infinite = ensemble is not None and ensemble.architecture.tail_indices[-1] <= 2
    if infinite or not all(each.finite for each in outputs):
        nothing = np.full((len(outputs[rows]), len(outputs)), np.nan)
        return Statistic(lambda draws, start: 0, lambda _: _named_covariance(nothing, nothing))
    of_array = covariance_rows(outputs, rows)
    return Statistic(
        lambda draws, start: of_array.add_up(draws["output"], start),
        lambda sums: _named_covariance(*of_array.finish(sums)),
    )


def _named_covariance(value: np.ndarray, se: np.ndarray) -> CellResult:
    return CellResult(0, {"covariance": value, "covariance_se": se})


def _against_nngp(ensemble: Ensemble, joint: JointSettings) -> Statistic[Draws, CellResult]:
    from gmdist.summary.joint import against_nngp  # it loads the kernels, which one input never needs

    return against_nngp(ensemble, joint)


def _along_inputs(results: list[CellResult]) -> CellResult:
    parts = defaultdict(list)
    for result in results:
        for name, value in result.values.items():
            parts[name].append(value)
    values = {name: each[0] if len(each) == 1 else np.concatenate(each) for name, each in parts.items()}
    if "covariance" in values:
        values |= covariance_marks(values)
    return CellResult(results[0].n_samples, values, _notes(results))


def _notes(results: list[CellResult]) -> str:
    return "; ".join(dict.fromkeys(each.note for each in results if each.note))

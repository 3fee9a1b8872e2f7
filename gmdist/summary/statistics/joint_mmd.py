"""The joint law of all outputs at all inputs, against N(0, K ⊗ I) with K the NNGP kernel."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gmdist.errors import GmdistError
from gmdist.stats.companions import BANDWIDTH, RELIABLE, RESOLVED, RESOLVED_AT, SE
from gmdist.stats.reduction import GROUP, Statistic
from gmdist.summary.declaration import AcrossInputs, Missing, declare
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Draws, Section

if TYPE_CHECKING:
    from gmdist.sampling.ensemble import Ensemble
    from gmdist.summary.extents import Extents
    from gmdist.summary.subject import Subject

_NAME = "mmd2_joint"
#: The kernel is made again for each part of the draws, so a costly one is left out.
_MOST_SECONDS = 10.0


def _kernel(ensemble: Ensemble) -> np.ndarray | Missing:
    from gmdist.theory.kernels.kernel import Kernel

    nngp, rows = Kernel(ensemble.network), ensemble.inputs.rows
    if rows is None:
        return Missing("the NNGP kernel needs fixed inputs")
    try:
        if reason := nngp.program(rows.shape[1:]).why_not_gaussian:
            return Missing(f"the wide limit's outputs are not independent Gaussians, since {reason}")
        if (seconds := nngp.seconds_per_pair(rows.shape[1:]) * len(rows) ** 2 / 2) > _MOST_SECONDS:
            return Missing(f"the NNGP kernel of these inputs would take about {seconds:,.0f} s; use fewer of them")
        kernel = nngp.points(rows).tile(None)
    except GmdistError as error:
        return Missing(f"the NNGP kernel is not known: {error}")
    return kernel if kernel.any() else Missing("the NNGP kernel is zero")


def _statistic(subject: Subject, extents: Extents) -> Statistic[Draws, CellResult]:
    from gmdist.stats.joint import JointTest

    assert subject.ensemble is not None
    is_finite = all(unit.finite for each in extents for unit in each["output"])
    kernel = _kernel(subject.ensemble) if is_finite else Missing("some draws leave float64's range, or are NaN")
    if isinstance(kernel, Missing):
        nothing = _result(math.nan, math.nan, math.nan, f"{_NAME}: {kernel.reason}")
        return Statistic(lambda draws, start: 0, lambda _: nothing)
    bandwidth = subject.joint.bandwidth or math.sqrt(subject.units * np.trace(kernel))
    # Noise on both sides only widens the kernel, and scales it.
    wider = math.sqrt(bandwidth**2 + 2 * subject.joint.noise)
    factor = (bandwidth / wider) ** (subject.inputs * subject.units)
    test = JointTest(kernel, wider, copies=subject.units)

    def add_up(draws: Draws, start: int) -> np.ndarray:
        by_unit = draws["output"].reshape(-1, subject.inputs, subject.units).mT
        groups = (by_unit[first : first + GROUP] for first in range(0, len(by_unit), GROUP))
        return np.sum([test.add_up(group.reshape(len(group), -1)) for group in groups], axis=0)

    def finish(sums: np.ndarray) -> CellResult:
        value, se = test.estimate(sums)
        # One draw moves the estimate by up to about 2·MMD/n, and a sample of nearly dead networks may have seen few.
        se = math.hypot(se, 2 * math.sqrt(max(value, 0)) / sums[0])
        return _result(factor * value, factor * se, bandwidth)

    return Statistic(add_up, finish)


def _result(value: float, se: float, bandwidth: float, note: str = "") -> CellResult:
    variables = {"": value, SE: se, RESOLVED: value > RESOLVED_AT * se, RELIABLE: not note, BANDWIDTH: bandwidth}
    return CellResult(0, {_NAME + suffix: np.array(each) for suffix, each in variables.items()}, note)


declare(
    AcrossInputs(
        name=_NAME,
        description="MMD² of all outputs at all inputs to the NNGP",
        dims=(),
        needs=lambda subject: subject.ensemble is not None and subject.inputs * subject.units > 1,
        sections=lambda subject, extents: [Section({"output": ()}, partial(_statistic, subject, extents))],
        join=lambda results, at_sites: results[0],
    )
)

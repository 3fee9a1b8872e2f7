"""The joint law of the outputs at several inputs, against the NNGP."""

import math

import numpy as np

from gmdist.errors import GmdistError
from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.joint import JointTest
from gmdist.stats.reduction import GROUP, Statistic
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Draws
from gmdist.summary.variables import RESOLVED_AT, JointSettings
from gmdist.theory.kernels.nngp import ONLY_FOR_CHAINS, kernel_tile, prepare, why_no_kernel


def against_nngp(ensemble: Ensemble, settings: JointSettings) -> Statistic[Draws, CellResult]:
    rows = ensemble.inputs.rows
    assert rows is not None
    chain = ensemble.network.chain
    reason = ONLY_FOR_CHAINS if chain is None else why_no_kernel(chain)
    try:
        kernel = np.zeros((1, 1)) if chain is None or reason else kernel_tile(prepare(chain, rows), None, "cpu")
    except GmdistError:
        kernel, reason = np.zeros((1, 1)), "the NNGP kernel leaves float64's range"
    if not kernel.any():
        note = f"mmd2_joint: {reason or 'the NNGP kernel is zero'}"
        return Statistic(lambda draws, start: 0, lambda _: _result(math.nan, math.nan, math.nan, note))
    bandwidth = settings.bandwidth or math.sqrt(np.trace(kernel))
    # Noise on both sides only widens the kernel, and scales it.
    wider = math.sqrt(bandwidth**2 + 2 * settings.noise)
    test, factor = JointTest(kernel, wider), (bandwidth / wider) ** len(rows)

    def add_up(draws: Draws, start: int) -> np.ndarray:
        outputs = draws["output"]
        return np.sum([test.add_up(outputs[first : first + GROUP]) for first in range(0, len(outputs), GROUP)], axis=0)

    def finish(sums: np.ndarray) -> CellResult:
        value, se, _, _ = test.finish(sums)
        # One draw moves the estimate by up to about 2·MMD/n, and a sample of nearly dead networks may have seen few.
        se = math.hypot(se, 2 * math.sqrt(max(value, 0)) / sums[0])
        return _result(factor * value, factor * se, bandwidth)

    return Statistic(add_up, finish)


def _result(value: float, se: float, bandwidth: float, note: str = "") -> CellResult:
    ends = {"": value, "_se": se, "_resolved": value > RESOLVED_AT * se, "_reliable": not note, "_bandwidth": bandwidth}
    return CellResult(0, {f"mmd2_joint{end}": np.array(each) for end, each in ends.items()}, note)

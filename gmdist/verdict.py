"""`gmdist mmd`: the MMD of users' files, and what it means in a line."""

import json
import math
from dataclasses import asdict
from pathlib import Path

from gmdist.arrays import read_numbers
from gmdist.report.table import with_error
from gmdist.stats.mmd import mmd_to_gaussian
from gmdist.stats.samples import Samples
from gmdist.stats.two_sample import mmd

_LEVEL = 0.05


def compare_files(file: Path, other: Path | None, bandwidth: float | None, *, as_json: bool) -> str:
    samples = [Samples(str(path), read_numbers(path)) for path in (file, other) if path is not None]
    if other is None:
        result = mmd_to_gaussian(samples[0], bandwidth=1.0 if bandwidth is None else bandwidth)
        verdicts = "No evidence that the samples are not Gaussian", "The samples are not Gaussian"
    else:
        result = mmd(samples[0], samples[1], "median" if bandwidth is None else bandwidth)
        verdicts = "No evidence that the two distributions differ", "The two distributions differ"
    counts, columns = [each.count for each in samples], samples[0].dimensions
    if as_json:
        numbers = {name: value if math.isfinite(value) else None for name, value in asdict(result).items()}
        return json.dumps(numbers | {"samples": counts, "dimensions": columns})
    p_value = "p < 1e-300" if result.p_value < 1e-300 else f"p = {result.p_value:.2g}"
    return (
        f"{verdicts[result.p_value < _LEVEL]} ({p_value}).\n"
        f"MMD² = {with_error(result.mmd2, result.se)}, at bandwidth {result.bandwidth:.4g}, from "
        f"{' and '.join(f'{count:,}' for count in counts)} samples of {columns} column{'s' * (columns > 1)}."
    )

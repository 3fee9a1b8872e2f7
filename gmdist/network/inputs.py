"""The inputs at which networks are evaluated."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gmdist.errors import GmdistError

MAX_INPUTS = 512
MAX_INPUT_VALUES = 2_000_000
REDRAWN = "normal"


@dataclass(frozen=True, eq=False)
class Inputs:
    """Fixed rows of shape (input, feature), or None for one N(0, 1) number redrawn with each network."""

    rows: np.ndarray | None

    @property
    def count(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    @property
    def features(self) -> int:
        return 1 if self.rows is None else self.rows.shape[1]

    def plain(self) -> list[list[float]] | str:
        return REDRAWN if self.rows is None else self.rows.tolist()


def as_inputs(value: Any) -> Inputs:
    if isinstance(value, Inputs):
        return value
    if isinstance(value, str) and value == REDRAWN:
        return Inputs(None)
    expected = f"must be rows of numbers of equal length, such as [[1.0, 0.5]], or {REDRAWN!r}"
    try:
        rows = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if rows.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise GmdistError(f"inputs: {expected}") from None
    if rows.size == 1:
        rows = rows.reshape(1, 1)
    if rows.ndim != 2 or not rows.size:
        raise GmdistError(f"inputs: {expected}; got shape {rows.shape}")
    if len(rows) > MAX_INPUTS or rows.size > MAX_INPUT_VALUES:
        raise GmdistError(
            f"inputs: shape {rows.shape} is past the limit of {MAX_INPUTS} rows and {MAX_INPUT_VALUES:,} numbers; "
            "use fewer rows"
        )
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise GmdistError(f"inputs: row {row + 1}, column {column + 1} is {rows[row, column]}; use finite numbers")
    return Inputs(np.ascontiguousarray(rows, dtype=np.float64) + 0.0)  # + 0.0 turns −0.0 into 0.0

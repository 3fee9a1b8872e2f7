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


def as_rows(field: str, value: Any, most_values: float = float("inf")) -> np.ndarray:
    """Finite float64 numbers over (row, feature)."""
    expected = "must be rows of numbers of equal length, such as [[1.0, 0.5]]"
    if np.ma.is_masked(value):
        raise GmdistError(f"{field}: has masked values; fill them, or drop their rows")
    try:
        rows = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if rows.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise GmdistError(f"{field}: {expected}") from None
    if rows.size == 1:
        rows = rows.reshape(1, 1)
    if rows.ndim != 2 or not rows.size:
        raise GmdistError(f"{field}: {expected}; got shape {rows.shape}")
    if rows.size > most_values:
        raise GmdistError(f"{field}: shape {rows.shape} is past the limit of {most_values:,} numbers; use fewer rows")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise GmdistError(f"{field}: row {row + 1}, column {column + 1} is {rows[row, column]}; use finite numbers")
    return np.ascontiguousarray(rows, dtype=np.float64)


def as_inputs(value: Any) -> Inputs:
    if isinstance(value, Inputs):
        return value
    if isinstance(value, str) and value == REDRAWN:
        return Inputs(None)
    rows = as_rows("inputs", value, MAX_INPUT_VALUES)
    if len(rows) > MAX_INPUTS:
        raise GmdistError(f"inputs: {len(rows):,} rows is past the limit of {MAX_INPUTS}; use fewer")
    return Inputs(rows + 0.0)  # which turns −0.0 into 0.0

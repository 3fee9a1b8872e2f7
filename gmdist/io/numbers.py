"""Numbers that a user passes in, as an array."""

from typing import Any

import numpy as np

from gmdist.errors import GmdistError


def as_rows(field: str, value: Any, most_values: float = float("inf"), *, most_axes: int = 2) -> np.ndarray:
    """Finite float64 numbers over (row, feature). With more axes allowed, a row may be a sequence or an image."""
    expected = "must be rows of numbers of equal length, such as [[1.0, 0.5]]"
    if most_axes > 2:
        expected += ", or have the shape (n, channels, length) or (n, channels, height, width)"
    if np.ma.is_masked(value):
        raise GmdistError(f"{field}: has masked values; fill them, or drop their rows")
    try:
        rows = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if rows.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise GmdistError(f"{field}: {expected}") from None
    if rows.size == 1 and not 2 <= rows.ndim <= most_axes:
        rows = rows.reshape(1, 1)
    if not 2 <= rows.ndim <= most_axes or not rows.size:
        raise GmdistError(f"{field}: {expected}; got shape {rows.shape}")
    if rows.size > most_values:
        raise GmdistError(f"{field}: shape {rows.shape} is past the limit of {most_values:,} numbers; use fewer rows")
    if not np.isfinite(rows).all():
        flat = rows.reshape(len(rows), -1)
        row, column = np.argwhere(~np.isfinite(flat))[0]
        raise GmdistError(f"{field}: row {row + 1}, column {column + 1} is {flat[row, column]}; use finite numbers")
    return np.ascontiguousarray(rows, dtype=np.float64)

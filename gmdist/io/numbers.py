"""Numbers that a user passes in, as an array."""

from typing import Any

import numpy as np

from gmdist.errors import GmdistError


def refuse_masked(**arrays: object) -> None:
    """Conversion to a plain array drops the mask, and the values under it would be taken for data."""
    for field, values in arrays.items():
        if np.ma.is_masked(values):
            raise GmdistError(f"{field}: has masked values; fill them, or drop their rows")


def as_array(field: str, value: Any, expected: str) -> np.ndarray:
    """Nested lists, a table, or any library's array on any device, as a NumPy array. It may share their memory.

    `expected` is for messages, and says what the caller needs, as in "must be a matrix".
    """
    refuse_masked(**{field: value})
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu()
        if value.element_size() < 4:  # NumPy lacks some of the small types, such as bfloat16
            value = value.float()
    try:
        return np.asarray(value)
    except ValueError:
        raise GmdistError(f"{field}: {expected}; its rows have different lengths") from None
    except (TypeError, RuntimeError):
        raise GmdistError(f"{field}: {expected}; NumPy cannot read this {type(value).__name__}") from None


def holds_real_numbers(array: Any) -> bool:
    """Booleans, integers or floats."""
    return array.dtype.kind in "biuf"


def as_rows(field: str, value: Any, most_values: float = float("inf"), *, most_axes: int = 2) -> np.ndarray:
    """Finite float64 numbers over (row, feature). With more axes allowed, a row may be a sequence or an image."""
    expected = "must be rows of numbers of equal length, such as [[1.0, 0.5]]"
    if most_axes > 2:
        expected += ", or have the shape (n, channels, length) or (n, channels, height, width)"
    rows = as_array(field, value, expected)
    if not holds_real_numbers(rows):
        raise GmdistError(f"{field}: {expected}; got values of type {rows.dtype}")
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

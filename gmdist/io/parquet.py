"""Parquet files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gmdist.errors import GmdistError
from gmdist.io.layout import without_row_labels
from gmdist.io.table import Table


def read_parquet(path: Path) -> Table:
    """Every column but the index, which pandas stores among them, at the end."""
    path.stat()  # Arrow's error for a missing file gives no cause
    stored = pa.parquet.read_table(path)
    # An index that only counts the rows is a description here, and no column.
    index = [name for name in (stored.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]
    stored = stored.drop_columns([name for name in index if name in stored.column_names])
    if 0 in stored.shape:
        raise GmdistError(f"{path}: has no rows of numbers")
    names = [" ".join(name.split()) for name in stored.column_names]
    columns = list(map(_numbers_or_text, stored.columns))
    return without_row_labels(
        Table(path, columns, names, True, np.arange(len(stored)) + 1, "row", row_labels=tuple(index))
    )


def _numbers_or_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.cast(pa.float64(), safe=False).fill_null(np.nan)
    text = pa.chunked_array([["" if cell is None else str(cell) for cell in column.to_pylist()]], pa.string())
    return pc.utf8_trim_whitespace(text)

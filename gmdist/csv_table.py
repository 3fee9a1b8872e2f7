"""CSV as people really save it."""

import csv
import io
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmdist.errors import GmdistError
from gmdist.files import read_text, reading

_HEAD_LINES = 20
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NOT_A_NAME = re.compile(r"[^\w]*(\d[\d\W]*|nan|inf(inity)?|na|n/a|null|none)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str] | None
    #: Strings, over (row, column).
    cells: np.ndarray
    lines: list[int]
    delimiter: str

    def numbers(self, columns: list[int] | slice = slice(None)) -> np.ndarray:
        cells = self.cells[:, columns]
        commas, points = (np.strings.find(cells, mark) >= 0 for mark in ",.")
        if commas.any():
            self._refuse(
                columns,
                points,
                "mixes decimal points and commas; use one of them, and no thousands separator",
            )
        # In 1,234 the mark may group thousands. Any number that could not be read so settles it.
        marked = commas if commas.any() else points & (self.delimiter == ";")
        if marked.any() and all(_GROUPED.fullmatch(cell) for cell in cells[marked]):
            has_whole = not marked.all()
            if has_whole or (commas.any() and self.delimiter != ";"):
                self._refuse(
                    columns,
                    marked,
                    "may have a thousands separator; save as CSV with plain numbers, such as 1234.5",
                )
        plain = np.strings.replace(np.strings.replace(cells, ",", "."), "−", "-")
        try:
            values = plain.astype(np.float64)
        except ValueError:
            values = np.where(np.vectorize(lambda cell: bool(_NUMBER.fullmatch(cell)))(plain), 0, np.nan)
        self._refuse(columns, ~np.isfinite(values) | (np.strings.find(cells, "_") >= 0), "is not a finite number")
        return values

    def numbers_or_labels(self, column: int) -> np.ndarray:
        """A column of text, unless most of it is numbers."""
        cells = self.cells[:, [column]]
        if np.mean([bool(_NUMBER.fullmatch(cell)) for cell in cells[:, 0]]) > 0.5:
            return self.numbers([column])[:, 0]
        self._refuse([column], cells == "", "")
        return np.array([" ".join(cell.split()) for cell in cells[:, 0]])  # a no-break space makes no new class

    def _refuse(self, columns: list[int] | slice, bad: np.ndarray, problem: str) -> None:
        for row, position in np.argwhere(bad)[:1]:
            column = int(np.arange(self.cells.shape[1])[columns][position])
            cell = self.cells[row, column]
            where = f"{self.path}: line {self.lines[row]}, column {self.names[column] if self.names else column + 1!r}"
            raise GmdistError(
                f"{where}: {cell[:40]!r} {problem}" if cell else f"{where} is blank; fill it or drop the row"
            )


def read_csv(path: Path) -> Table:
    """Fields are separated by tabs, semicolons, commas or spaces. The header is optional, and # starts a comment."""
    return _table(path, read_text(path))


def read_csv_numbers(path: Path) -> np.ndarray:
    """`read_csv(path).numbers()`. Where the first lines settle the format, Arrow reads the rest, far faster."""
    text = read_text(path)
    *first, rest = text.split("\n", _HEAD_LINES)
    with suppress(ValueError):  # the whole table then names what is wrong
        head = _table(path, "\n".join(first))
        plain = head.delimiter != ";" and (np.strings.find(head.cells, ",") < 0).all()
        if plain and head.lines[-2:] == [_HEAD_LINES - 1, _HEAD_LINES] and '"' not in rest:
            values = np.vstack([head.numbers(), _plain_numbers(rest.rstrip("\n"), head.delimiter, head.cells.shape[1])])
            if np.isfinite(values).all():
                return values
    return _table(path, text).numbers()


def _plain_numbers(text: str, delimiter: str, width: int) -> np.ndarray:
    import pyarrow.csv

    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        io.BytesIO(text.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "float64")),
    )
    return np.column_stack(table.columns)


def _table(path: Path, text: str) -> Table:
    delimiter = _delimiter(text)
    rows: list[list[str]] = []
    lines: list[int] = []
    blanks: list[int] = []
    with reading(path):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        for raw in reader:
            row = [cell.strip() for cell in raw if delimiter != " " or cell]
            if not any(row):
                blanks.append(reader.line_num)
            elif not _is_remark(row[0]):
                rows.append(row)
                lines.append(reader.line_num)
    while rows and all(len(row) > 1 and not row[-1] for row in rows):  # a delimiter ends every line
        rows = [row[:-1] for row in rows]
    names = rows[0] if rows and _is_header(rows[0]) else None
    all_lines, rows, lines = lines, rows[bool(names) :], lines[bool(names) :]
    if not rows:
        raise GmdistError(f"{path}: has no rows of numbers")
    if delimiter == "," and all(re.fullmatch(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row)) for row in rows):
        if names is not None and len(names) == 1:
            rows, delimiter = [[",".join(row)] for row in rows], ";"
        elif names is None and any(len(row) == 2 for row in rows):
            raise GmdistError(
                f"{path}: line {lines[0]}: {','.join(rows[0])!r} may be two numbers or one with a decimal comma; "
                "add a header line that names each column"
            )
    width = len(names or rows[0])
    for row, line in zip(rows, lines, strict=True):
        if len(row) != width:
            raise GmdistError(
                f"{path}: line {line} has {len(row)} fields, but the first line has {width}; "
                "keep one header line at most, then rows of equal length"
            )
    if width == 1 and {b - a for a, b in itertools.pairwise(all_lines)} != {2}:
        for line in (line for line in blanks if all_lines[0] < line < lines[-1]):
            raise GmdistError(f"{path}: line {line} is blank, which may be a missing value; fill it or delete it")
    cells = np.array(rows, dtype=np.dtypes.StringDType())
    if names is None:
        _refuse_numbered_header(path, cells)
    elif not names[0] and width > 1:  # the row labels that pandas and R write
        names, cells = names[1:], cells[:, 1:]
    return Table(path, names, cells, lines, delimiter)


def _is_remark(start: str) -> bool:
    """A comment, or Excel's `sep=` line. Excel's errors, such as #N/A, are data."""
    return start.lower().startswith("sep=") or bool(re.match(r"#(?![A-Z/0]+[!?A]$|#+$)", start))


def _delimiter(text: str) -> str:
    lines = (line.strip() for line in io.StringIO(text))
    head = "\n".join(itertools.islice((line for line in lines if line and not _is_remark(line)), 50))
    unquoted = re.sub(r'"[^"]*"', "q", head)
    first, _, body = unquoted.partition("\n")
    body = body or first
    if marks := [mark for mark in "\t;|," if mark in body]:
        return next((mark for mark in marks if mark in first), marks[0])
    return " " if re.search(r"\d +[-+.\d]", body) and re.search(r"\S +\S", first) else ","


def _is_header(row: list[str]) -> bool:
    numbered = [str(i) for i in range(len(row) - 1)]
    if row[0] == "" and row[1:] == numbered:
        return True
    named = [cell for cell in row if not _NOT_A_NAME.fullmatch(cell) and not cell.startswith("#")]
    return bool(named) and not any(_NUMBER.fullmatch(cell.replace("−", "-")) for cell in row)


def _refuse_numbered_header(path: Path, cells: np.ndarray) -> None:
    numbered = cells[0].tolist() == [str(i) for i in range(cells.shape[1])]
    if numbered and len(cells) > 1 and (np.strings.find(cells[1:], ".") >= 0).all():
        raise GmdistError(
            f"{path}: the first line, {','.join(cells[0])[:40]!r}, may be column numbers or data; "
            "delete it, or put a header of names above the data"
        )

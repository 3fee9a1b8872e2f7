"""Whether a first row of numbers, such as 0,1,2 or 400.5,410.5, may be the columns' names and not data."""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gmdist.io import cells

#: A row is in doubt if data would look like it less often than this. Whole numbers and words are the usual names.
_RARE_FOR_USUAL_NAMES = 0.02
_RARE = 0.002
_MOST_DIGITS = 5
_TARGET_NAMES = ("y", "label", "class", "target")


def counts_from_zero(row: list[str]) -> bool:
    return bool(row) and row == [str(i) for i in range(len(row))]


def may_be_names(head: list[tuple[str, ...]], columns: list[pa.ChunkedArray]) -> bool:
    """`head` is the first rows of `columns`, two or more."""
    first, *rest = head
    numbered = [i for i, cell in enumerate(first) if cells.is_number(cell)]
    names = [first[i] for i in numbered]
    if not names or len(set(names)) < len(names):
        return False
    if counts_from_zero(names) or any(_begins_with_its_name(column) for column in columns):
        return True
    below = [[row[i] for i in numbered] for row in rest if all(cells.is_number(row[i]) for i in numbered)]
    values = np.array([[float(_plain(cell)) for cell in row] for row in [names, *below]])
    if not below or not np.isfinite(values).all():
        return False
    rare = _RARE_FOR_USUAL_NAMES if all(map(cells.is_whole, names)) else _RARE
    # Numbers of many digits have fewer places just by being large.
    are_short = all(len(Decimal(_plain(name)).as_tuple().digits) <= _MOST_DIGITS for name in names)
    if (are_short or all(map(cells.is_whole, names))) and _chance_of_so_few_places(names, below) < rare:
        return True
    return _chance_of_such_values(values[0], values[1:]) < _RARE


def _plain(number: str) -> str:
    return number.replace(",", ".").replace("−", "-")


def _begins_with_its_name(column: pa.ChunkedArray) -> bool:
    """Whether its first cell is a word that never comes again, though the classes below it do."""
    word = column[0].as_py()
    if not cells.is_text(word) or pc.any(pc.equal(column[1:], word)).as_py():
        return False
    # Good and Turing's estimate of the chance of a new class: the share of the cells that occur once.
    chance = np.sum(pc.value_counts(column).field("counts").to_numpy() == 1) / len(column)
    return word.lower() in _TARGET_NAMES or bool(chance < _RARE_FOR_USUAL_NAMES)


def _chance_of_so_few_places(first: Sequence[str], below: list[list[str]]) -> float:
    """That no cell of a row of data has more decimal places than `first`, by Laplace's rule in each column."""
    places = np.array([[-int(Decimal(_plain(cell)).as_tuple().exponent) for cell in row] for row in [first, *below]])
    as_short = (places[1:] <= max(places[0].max(), 0)).sum(axis=0)
    return float(np.prod((as_short + 1) / (len(below) + 2)))


def _chance_of_such_values(first: np.ndarray, below: np.ndarray) -> float:
    """Names such as widths or wavelengths rise or fall along the row, and have no reason to lie among the data."""
    if not _is_ordered(first):
        return 1.0
    by_order = 1.0 if any(map(_is_ordered, below)) else 2 / math.factorial(len(first))
    # A few rows may be close together by chance, so their size counts towards their spread.
    spread = np.ptp(below, axis=0) + np.abs(below).max(axis=0) / len(below)
    gap = np.abs(first - np.clip(first, below.min(axis=0), below.max(axis=0)))
    spreads_away = gap[spread > 0] / spread[spread > 0]
    # Even with Cauchy's tails, only about 1 in n(1 + r) cells lies r spreads beyond n others.
    by_distance = np.prod(1 / (1 + spreads_away)) / len(below) if (spreads_away > 1).any() else 1.0
    return float(min(by_order, by_distance))


def _is_ordered(row: np.ndarray) -> bool:
    return bool((row[1:] >= row[:-1]).all() or (row[1:] <= row[:-1]).all())

"""How the compiled loops reach entries, listings and scales."""

from typing import Any, NamedTuple

import numpy as np

from gmdist.runtime.jit import inline
from gmdist.runtime.lanes import LANES, full, load, store


class Sides(NamedTuple):
    """The numbers of the two inputs of each pair. Those of 16 inputs are over (number, lane)."""

    rows: np.ndarray
    columns: np.ndarray
    #: Whether `rows` has one input's numbers, which every lane shares.
    is_one_row: bool


class Plane(NamedTuple):
    """Where the rows of an instruction's two listings begin for the class at hand, and how many they are."""

    down: int
    height: int
    across: int
    width: int
    pitch: int
    #: From an entry of the NNGP to that of the NTK; 0 if there is no NTK.
    to_ntk: int


@inline
def get(arena: Any, entry: Any) -> Any:
    return load(arena, entry * LANES)


@inline
def put(arena: Any, entry: Any, value: Any) -> None:
    store(arena, entry * LANES, value)


@inline
def listed(tables: Any, at: Any) -> Any:
    return np.int64(tables[np.uint64(at)])  # unsigned, so that Numba adds no test for a negative index


@inline
def of_row(sides: Any, at: Any) -> Any:
    if sides.is_one_row:
        return full(sides.rows[np.uint64(at)], sides.rows.dtype)
    return load(sides.rows, at * LANES)


@inline
def of_column(sides: Any, at: Any) -> Any:
    return load(sides.columns, at * LANES)


@inline
def product(sides: Any, p: Any, q: Any) -> Any:
    return of_row(sides, p) * of_column(sides, q)


@inline
def scales_at(tables: Any, plane: Any, layout: Any, i: Any, j: Any) -> Any:
    """Where the row's scales and the column's start, for entry (i, j) of a plane that is listed by positions."""
    down, across = plane.down + 2 * i, plane.across + 2 * j
    p, q = listed(tables, down) + listed(tables, across), listed(tables, down + 1) + listed(tables, across + 1)
    return layout.start + p * layout.per_position, layout.start + q * layout.per_position

"""The inputs at which networks are evaluated."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.io.numbers import as_rows
from gmdist.network.layers.base import Shape

MAX_INPUTS = 512
MAX_INPUT_VALUES = 2_000_000
REDRAWN = "normal"


@dataclass(frozen=True, eq=False)
class Inputs:
    """Fixed values over (input, channel, *positions), or None for one N(0, 1) number redrawn with each network."""

    rows: np.ndarray | None

    @property
    def count(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    @property
    def shape(self) -> Shape:
        return Shape(1) if self.rows is None else Shape(self.rows.shape[1], self.rows.shape[2:])

    def plain(self) -> list[Any] | str:
        return REDRAWN if self.rows is None else self.rows.tolist()


def as_inputs(value: Any) -> Inputs:
    if isinstance(value, Inputs):
        return value
    if isinstance(value, str) and value == REDRAWN:
        return Inputs(None)
    rows = as_rows("inputs", value, MAX_INPUT_VALUES, most_axes=4)
    if len(rows) > MAX_INPUTS:
        raise GmdistError(f"inputs: {len(rows):,} rows is past the limit of {MAX_INPUTS}; use fewer")
    return Inputs(rows + 0.0)  # which turns −0.0 into 0.0

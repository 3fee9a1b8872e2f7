"""How a costly kernel is cut into tiles.

The rows of the data stand in one line: the pool, whose first rows are trained on and whose last are for validation,
and then the test rows. Training on `size` rows takes the kernel of the first `size` with themselves, and with every
row that is held out. Tiles lie on and below the diagonal, at places that do not depend on the size.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

#: The numbers of a tile's row and column.
TilePlace = tuple[int, int]


@dataclass(frozen=True)
class TileGrid:
    side: int
    #: Where the validation rows start, where the test rows start, and where those end.
    held_out: int
    pool: int
    total: int

    @cached_property
    def edges(self) -> np.ndarray:
        parts = (0, self.held_out), (self.held_out, self.pool), (self.pool, self.total)
        return np.concatenate([*(np.arange(start, stop, self.side) for start, stop in parts), [self.total]])

    def ranges(self, place: TilePlace, size: int) -> tuple[range, range]:
        """The rows and the columns of a tile that this training size needs."""
        rows, columns = (range(self.edges[each], self.edges[each + 1]) for each in place)
        if rows.start < self.held_out:
            rows = range(rows.start, min(rows.stop, size))
        return rows, range(columns.start, min(columns.stop, size))

    def entries(self, size: int) -> np.ndarray:
        """How many values of each tile this size needs, over its place. Columns that it does not reach are left off."""
        starts, stops = self.edges[:-1], self.edges[1:]
        trained_on = np.maximum(np.minimum(stops, size) - starts, 0)
        heights = np.where(starts < self.held_out, trained_on, stops - starts)
        return np.tril(np.outer(heights, trained_on[trained_on > 0]))


def pairs_in(entries: np.ndarray) -> np.ndarray:
    """The pairs of inputs behind the entries of each tile. One on the diagonal is symmetric."""
    pairs, diagonal = entries.copy(), np.diag_indices(min(entries.shape))
    pairs[diagonal] = (entries[diagonal] + np.sqrt(entries[diagonal]).astype(int)) // 2
    return pairs

"""The Cholesky factor of a kernel plus noise, in tiles, and substitution with it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gmdist.inference import tile_algebra as algebra
from gmdist.inference.gram import TILE, Gram, rounding
from gmdist.inference.places import Place
from gmdist.runtime.memory import require_memory
from gmdist.runtime.progress import Advance, progress

#: Test points that are solved for at once, which takes this many rows of memory beside the factor.
SOLVED_AT_ONCE = 512
#: A card makes a tile of the kernel all at once, which takes about this many more.
_WORKING_TILES = 16


def factor_bytes(n: int, features: int, tile: int = TILE) -> float:
    return 8.0 * n * ((n + min(n, tile)) / 2 + features + SOLVED_AT_ONCE)


def room_needed(n: int, features: int, cards: int, tile: int = TILE) -> float:
    """The factor, and what each of the cards that share it needs beside its share."""
    beside = _WORKING_TILES * min(n, tile) ** 2
    if cards > 1:  # every input, another card's row of tiles, and one more of its own than the average
        beside += n * (features + 2 * min(n, tile))
    return factor_bytes(n, features, tile) + 8.0 * cards * beside


def require_room(x: np.ndarray, place: Place, tile: int) -> None:
    require_memory(
        "X",
        room_needed(len(x), x[0].size, place.cards, tile),
        f"the kernel of {len(x):,} training points",
        "use fewer, or give a Dask client whose workers have that much between them",
        place.memory,
    )


class Factor:
    """L, with L Lᵀ = K + noise. The noise is one number, or one for each point. Substitution overwrites its tiles."""

    def __init__(self, gram: Gram, noise: float | np.ndarray) -> None:
        self._place = gram.place
        self._rows: list[list[Any]] = [[] for _ in gram.spans]
        products = sum(j + 1 for _, j in gram.lower_triangle())
        with progress("Factoring the kernel", products, gram.show_progress) as advance:
            #: None if the factorisation failed.
            self.log_determinant = self._factor(gram, noise, advance)

    def _change(self, row: int, *call: Any) -> Any:
        return self._place.step(row, *call, overwrites=True)

    def _factor(self, gram: Gram, noise: float | np.ndarray, advance: Advance) -> float | None:
        """Column by column, each made only when its turn comes, so that a failure is found early."""
        place, total = self._place, 0.0
        for j, span in enumerate(gram.spans):
            corner = gram.tile(j, j)
            for left in self._rows[j]:
                corner = self._change(j, algebra.subtract_square, corner, left)
            corner = self._change(j, algebra.cholesky, corner, noise[span] if isinstance(noise, np.ndarray) else noise)
            errors = rounding(gram.kernel) * gram.variance[span]
            part = place.fetch(place.step(j, algebra.log_determinant, corner, errors))
            if part is None:
                return None
            total += part
            self._rows[j].append(corner)
            advance(j + 1)
            for i in range(j + 1, len(gram.spans)):
                self._rows[i].append(self._eliminate(i, gram.tile(i, j), self._rows[i]))
                advance(j + 1)
        return total

    def _eliminate(self, row: int, tile: Any, solved: list[Any]) -> Any:
        """The next tile of a row of the factor, or of a solution, from the tiles to its left."""
        *before, corner = self._rows[len(solved)]
        for left, right in zip(solved, before, strict=True):
            tile = self._change(row, algebra.subtract, tile, left, right)
        return self._change(row, algebra.solve, tile, corner)

    def forward(self, tiles: Iterable[Any]) -> list[Any]:
        """Forward substitution: L⁻¹ b, for each row b of the tiles."""
        solved: list[Any] = []
        for j, tile in enumerate(tiles):
            solved.append(self._eliminate(j, tile, solved))
        return solved

    def backward(self, tiles: list[Any]) -> list[Any]:
        """Back substitution: L⁻ᵀ b. After `forward`, that makes (K + noise)⁻¹ b."""
        for i in reversed(range(len(tiles))):
            tiles[i] = self._change(i, algebra.solve, tiles[i], self._rows[i][i], False)
            for j in range(i):
                tiles[j] = self._change(i, algebra.subtract, tiles[j], tiles[i], self._rows[i][j], False)
        return tiles

"""The Gaussian process posterior. Only the lower triangle of the kernel exists, in tiles, and it becomes the factor."""

import copy
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.inference import tile_algebra as algebra
from gmdist.inference.places import Place
from gmdist.network import Network
from gmdist.runtime.memory import require_memory
from gmdist.theory.kernels.nngp import Points, kernel_tile, prepare, require_kernel

TILE = 2048
#: Test points that are solved for at once, which takes this many rows of memory beside the factor.
_SOLVED_AT_ONCE = 512
#: A card makes a tile of the kernel all at once, which takes about this many more.
_WORKING_TILES = 16


def factor_bytes(n: int, features: int, tile: int = TILE) -> float:
    return 8.0 * n * ((n + min(n, tile)) / 2 + features + _SOLVED_AT_ONCE)


def room_needed(n: int, features: int, cards: int, tile: int = TILE) -> float:
    """The factor, and what each of the cards that share it needs beside its share."""
    beside = _WORKING_TILES * min(n, tile) ** 2
    if cards > 1:  # every input, another card's row of tiles, and one more of its own than the average
        beside += n * (features + 2 * min(n, tile))
    return factor_bytes(n, features, tile) + 8.0 * cards * beside


def require_room(x: np.ndarray, place: Place, tile: int) -> None:
    require_memory(
        "X",
        room_needed(len(x), x.shape[1], place.cards, tile),
        f"the kernel of {len(x):,} training points",
        "use fewer, or give a Dask client whose workers have that much between them",
        place.memory,
    )


def _weighted(weights: Any, train: Points, test: Points, device: str, threads: int) -> np.ndarray:
    return algebra.to_host(kernel_tile(test, train, device, threads) @ weights.T)


def _raised(noise: float, largest_variance: float) -> float:
    """Ten times the noise, skipping the steps that could not change a single digit of the kernel's diagonal."""
    log_least = math.log10(sys.float_info.epsilon * largest_variance or 1e-300)
    noise = noise * 10 if noise > 0 else 10.0 ** math.floor(log_least)
    return noise * 10.0 ** max(0, math.ceil(log_least - math.log10(noise)))


class Posterior:
    """Given targets over (point, output). If the factorisation fails, `noise` is raised tenfold until it does not.

    Without `keep_factor` it holds little memory, and factors the kernel again for each variance or covariance.
    """

    def __init__(
        self,
        network: Network,
        x: np.ndarray,
        y: np.ndarray,
        noise: float,
        place: Place,
        tile: int = TILE,
        *,
        keep_factor: bool = True,
    ) -> None:
        n, self._network, self._place, self._device, self._tile = len(x), network, place, place.device, tile
        points = prepare(require_kernel(network), x, n)
        #: The training points of each row of tiles.
        self._spans = [slice(start, start + tile) for start in range(0, n, tile)]
        self._train = [place.share(points[span], i) for i, span in enumerate(self._spans)]
        self.noise = noise
        while (log_determinant := self._factor(points.variance)) is None:
            self.noise = _raised(self.noise, points.variance.max())
        targets = (place.step(i, algebra.to_device, y[span].T, place.device) for i, span in enumerate(self._spans))
        whitened = self._forward(targets)
        fit = sum(place.fetch(place.step(i, algebra.squared_norms, each)).sum() for i, each in enumerate(whitened))
        self.log_marginal_likelihood = -float(fit + y.shape[1] * (log_determinant + n * math.log(2 * math.pi))) / 2
        self._weights, self._variances = self._backward(whitened), points.variance
        if not keep_factor:
            self._rows: list[list[Any]] = []

    def _factored(self) -> "Posterior":
        """Itself, or a copy that has the factor for as long as it is used."""
        if self._rows:
            return self
        other = copy.copy(self)
        other._factor(self._variances)
        return other

    def _kernel(self, row: int, rows: Any, columns: Any) -> Any:
        return self._place.step(row, kernel_tile, rows, columns, self._device, self._place.threads)

    def _change(self, row: int, *call: Any) -> Any:
        return self._place.step(row, *call, overwrites=True)

    def _factor(self, variances: np.ndarray) -> float | None:
        """Column by column, each made only when its turn comes, so that a failure is found early."""
        self._rows = [[] for _ in self._spans]
        total = 0.0
        for j, span in enumerate(self._spans):
            corner = self._kernel(j, self._train[j], None)
            for left in self._rows[j]:
                corner = self._change(j, algebra.subtract_square, corner, left)
            corner = self._change(j, algebra.cholesky, corner, self.noise)
            part = self._place.fetch(self._place.step(j, algebra.log_determinant, corner, variances[span]))
            if part is None:
                return None
            total += part
            self._rows[j].append(corner)
            for i in range(j + 1, len(self._spans)):
                self._rows[i].append(self._eliminate(i, self._kernel(i, self._train[i], self._train[j]), self._rows[i]))
        return total

    def _eliminate(self, row: int, tile: Any, solved: list[Any]) -> Any:
        """The next tile of a row of the factor, or of a solution, from the tiles to its left."""
        *before, corner = self._rows[len(solved)]
        for left, right in zip(solved, before, strict=True):
            tile = self._change(row, algebra.subtract, tile, left, right)
        return self._change(row, algebra.solve, tile, corner)

    def _forward(self, tiles: Iterator[Any]) -> list[Any]:
        """Forward substitution: L⁻¹ b, for the factor L and each row b of the tiles."""
        solved: list[Any] = []
        for j, tile in enumerate(tiles):
            solved.append(self._eliminate(j, tile, solved))
        return solved

    def _backward(self, tiles: list[Any]) -> list[Any]:
        """Back substitution: L⁻ᵀ b. After `_forward`, that makes (K + noise)⁻¹ b."""
        for i in reversed(range(len(tiles))):
            tiles[i] = self._change(i, algebra.solve, tiles[i], self._rows[i][i], False)
            for j in range(i):
                tiles[j] = self._change(i, algebra.subtract, tiles[j], tiles[i], self._rows[i][j], False)
        return tiles

    def _pieces(self, x: np.ndarray, size: int) -> Iterator[tuple[Points, Any]]:
        for start in range(0, len(x), size):
            points = prepare(require_kernel(self._network), x[start : start + size])
            yield points, self._place.share(points, 0)

    def _combine(self, weights: list[Any], x: np.ndarray) -> np.ndarray:
        """K(x, train) · weightsᵀ."""
        place, results = self._place, []
        for _, test in self._pieces(x, self._tile):
            pairs = enumerate(zip(weights, self._train, strict=True))
            parts = [place.step(j, _weighted, *pair, test, self._device, place.threads) for j, pair in pairs]
            results.append(sum(map(place.fetch, parts)))
        return np.vstack(results)

    def _whitened(self, test: Any) -> list[Any]:
        return self._forward(self._kernel(j, test, train) for j, train in enumerate(self._train))

    def mean(self, x: np.ndarray) -> np.ndarray:
        values = self._combine(self._weights, x)
        if not np.isfinite(values).all():
            raise GmdistError("y: the predictions leave float64's range; rescale the targets or raise the noise")
        return values

    def variance(self, x: np.ndarray) -> np.ndarray:
        """Of the function itself, without the noise. It is the same for every output."""
        place, factored, results = self._place, self._factored(), []
        for points, test in self._pieces(x, _SOLVED_AT_ONCE):
            parts = [place.step(j, algebra.squared_norms, tile) for j, tile in enumerate(factored._whitened(test))]
            results.append(np.maximum(points.variance - sum(map(place.fetch, parts)), 0))
        return np.concatenate(results)

    def covariance(self, x: np.ndarray) -> np.ndarray:
        require_memory("X", 24.0 * len(x) ** 2, f"the covariance of {len(x):,} points", "ask for return_std instead")
        out = kernel_tile(prepare(require_kernel(self._network), x, len(x)), None, "cpu", self._place.threads)
        factored = self._factored()
        for i, (_, test) in enumerate(self._pieces(x, _SOLVED_AT_ONCE)):
            start = i * _SOLVED_AT_ONCE
            out[start:, start : start + _SOLVED_AT_ONCE] -= self._combine(
                factored._backward(factored._whitened(test)), x[start:]
            )
        out = np.tril(out) + np.tril(out, -1).T
        np.fill_diagonal(out, np.maximum(out.diagonal(), 0))
        return out

"""Double sums of the Gaussian kernel in m dimensions, in tiles, and the groups that bound their cost."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from gmdist.runtime.threads import in_threads
from gmdist.stats.samples import Samples

#: Every pair is used up to this many samples. Past it, only pairs within random groups, so the work stays level.
ALL_PAIRS_UP_TO = 30_000
_MIN_GROUP = 1000
_VALUES_HELD = 2**24
_TILE, _PARTS, _FAR = 256, 8, 140


def group_count(n: int) -> int:
    return -(-n // max(ALL_PAIRS_UP_TO**2 // n, _MIN_GROUP))


def random_groups(samples: Samples, count: int) -> Iterator[np.ndarray]:
    """Each group spans the whole sample, which may be sorted. A large sample is read several times."""
    at_once = max(1, _VALUES_HELD * count // (samples.count * samples.dimensions))
    for first in range(0, count, at_once):
        rows, labels = [], []
        for piece, start in samples.pieces():
            label = np.random.default_rng([samples.count, start]).integers(count, size=len(piece))
            wanted = (first <= label) & (label < first + at_once)
            rows.append(piece[wanted])
            labels.append(label[wanted])
        label = np.concatenate(labels)
        order = np.argsort(label, kind="stable")
        yield from np.split(np.concatenate(rows)[order], np.flatnonzero(np.diff(label[order])) + 1)


def standard_error(influence_variance: float, pair_noise: float) -> float:
    """The spread of the influences counts the pairs' own noise twice; its null value is taken off once."""
    return math.sqrt(max(influence_variance - pair_noise, pair_noise))


def kernel_sums(points: np.ndarray, values: np.ndarray, threads: int = 1) -> np.ndarray:
    """Σⱼ exp(−|xᵢ − xⱼ|²/2) valuesⱼ over j ≠ i, from the lower triangle's tiles."""
    import torch

    x = points - np.median(points, axis=0)
    half_norms = (x * x).sum(1, keepdims=True) / 2
    ones = np.ones_like(half_norms)
    left, right = np.hstack([x, -half_norms, ones]), np.hstack([x, ones, -half_norms])
    blocks = [slice(start, start + _TILE) for start in range(0, len(x), _TILE)]
    reach = [math.sqrt(2 * half_norms[block].max()) for block in blocks]
    # A fixed number of parts, each with its own sums, so that threads change no bit.
    sums = np.zeros((_PARTS if len(blocks) > 2 * _PARTS else 1, *values.shape))

    def add_part(part: int) -> None:
        for i in range(part, len(blocks), len(sums)):
            for j, columns in enumerate(blocks[: i + 1]):
                rows = blocks[i]
                if min(reach[i], reach[j]) > _FAR:  # the expanded square would cancel
                    tile = cdist(x[rows], x[columns], "sqeuclidean") / -2
                else:
                    tile = left[rows] @ right[columns].T
                in_torch = torch.from_numpy(tile)  # whose exp is vectorised
                (in_torch.clamp_(-600, 0) if reach[i] + reach[j] > 34 else in_torch).exp_()  # subnormals are slow
                if i == j:
                    np.fill_diagonal(tile, 0)
                else:
                    sums[part, columns] += tile.T @ values[rows]
                sums[part, rows] += tile @ values[columns]

    in_threads(add_part, range(len(sums)), threads)
    return np.asarray(sums.sum(axis=0))

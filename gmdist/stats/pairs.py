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
#: The side of a tile, and the number of parts among which the rows of tiles are dealt.
_TILE, _PARTS = 256, 8
#: In bandwidths from the median. Between two points this far out, |x|² + |y|² − 2 x·y would cancel.
_FAR = 140
#: exp is slow where it gives subnormal numbers, so exponents are held here. Only points this far apart come near it.
_LEAST_EXPONENT, _FAR_APART = -600, 34


def group_count(n: int) -> int:
    group_size = max(ALL_PAIRS_UP_TO**2 // n, _MIN_GROUP)
    return math.ceil(n / group_size)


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
    # The product of a row of each is −|xᵢ − xⱼ|²/2.
    left, right = np.hstack([x, -half_norms, ones]), np.hstack([x, ones, -half_norms])
    spans = [slice(start, start + _TILE) for start in range(0, len(x), _TILE)]
    reach = [math.sqrt(2 * half_norms[span].max()) for span in spans]
    # A fixed number of parts, each with its own sums, so that threads change no bit.
    parts = _PARTS if len(spans) > 2 * _PARTS else 1
    sums = np.zeros((parts, *values.shape))

    def add_part(part: int) -> None:
        for i in range(part, len(spans), parts):
            for j in range(i + 1):
                rows, columns = spans[i], spans[j]
                if min(reach[i], reach[j]) > _FAR:
                    tile = cdist(x[rows], x[columns], "sqeuclidean") / -2
                else:
                    tile = left[rows] @ right[columns].T
                in_torch = torch.from_numpy(tile)  # the same memory; torch's exp is vectorised
                if reach[i] + reach[j] > _FAR_APART:
                    in_torch.clamp_(_LEAST_EXPONENT, 0)
                in_torch.exp_()
                if i == j:
                    np.fill_diagonal(tile, 0)
                else:
                    sums[part, columns] += tile.T @ values[rows]
                sums[part, rows] += tile @ values[columns]

    in_threads(add_part, range(parts), threads)
    return np.asarray(sums.sum(axis=0))

"""Double sums of the Gaussian kernel in m dimensions, in tiles, and the groups that bound their cost."""

from collections.abc import Iterator

import numpy as np
import torch

from gmdist.stats.samples import Samples

#: Every pair is used up to this many samples. Past it, only pairs within random groups, so the work stays level.
ALL_PAIRS_UP_TO = 30_000
_MIN_GROUP = 1000
_VALUES_HELD = 2**24
_TILE = 256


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


def kernel_sums(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Σⱼ exp(−|xᵢ − xⱼ|²/2) valuesⱼ over j ≠ i, from the lower triangle's tiles."""
    x, weights = torch.from_numpy(points - np.median(points, axis=0)), torch.from_numpy(values)
    half_norms = (x * x).sum(1, keepdim=True) / 2
    ones = torch.ones_like(half_norms)
    left, right = torch.cat([x, -half_norms, ones], 1), torch.cat([x, ones, -half_norms], 1)
    # Between two far points, the expanded square would cancel.
    far = [bool(part.max() > 1e4) for part in half_norms.split(_TILE)]
    sums = torch.zeros_like(weights)
    for i in range(len(far)):
        rows = slice(i * _TILE, (i + 1) * _TILE)
        for j in range(i + 1):
            columns = slice(j * _TILE, (j + 1) * _TILE)
            if far[i] and far[j]:
                tile = torch.cdist(x[rows], x[columns], compute_mode="donot_use_mm_for_euclid_dist").square_() / -2
            else:
                tile = left[rows] @ right[columns].T
            tile.clamp_(-600, 0).exp_()  # subnormal numbers are slow
            if i == j:
                tile.fill_diagonal_(0)
            else:
                sums[columns].addmm_(tile.T, weights[rows])
            sums[rows].addmm_(tile, weights[columns])
    return sums.numpy()

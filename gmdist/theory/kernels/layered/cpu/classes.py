"""Pairs of positions in classes that no operation of a stage mixes, so that a class can go through it in cache."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmdist.theory.kernels.layered.axes import AxisMap, Pairs

#: Short classes are joined up to about this many pairs, since each costs a little to start.
_PAIRS_A_CLASS = 16
#: The offsets of a value's diagonals in each class.
Classes = tuple[tuple[int, ...], ...]


def in_classes(values: Mapping[int, Pairs], links: Sequence[tuple[int, int, AxisMap | None]]) -> dict[int, Classes]:
    """Along one axis. A link is (a value, its source, the map between them or None)."""
    sizes = [len(pairs.offsets) for pairs in values.values()]
    firsts = dict(zip(values, np.cumsum(sizes) - sizes, strict=True))
    ends = [np.zeros((2, 1), int)]
    for new, old, between in links:
        ends.append(_edges(values[new], values[old], between) + np.array([[firsts[new]], [firsts[old]]]))
    edges = np.hstack(ends)
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(sum(sizes),) * 2)
    count, labels = connected_components(graph, directed=False)

    labels_of = {value: labels[firsts[value] :][: len(pairs.offsets)] for value, pairs in values.items()}
    longest = np.max([np.bincount(labels_of[value], pairs.counts, count) for value, pairs in values.items()], axis=0)
    joined = np.unique((np.cumsum(longest) - longest) // _PAIRS_A_CLASS, return_inverse=True)[1]
    return {
        value: _grouped(pairs.offsets, tuple(joined[labels_of[value]].tolist()), int(joined[-1]) + 1)
        for value, pairs in values.items()
    }


@lru_cache(maxsize=64)
def _edges(new: Pairs, old: Pairs, between: AxisMap | None) -> np.ndarray:
    """Over (new or old, edge): the diagonals that are read, by their order."""
    order = {offset: index for index, offset in enumerate(old.offsets)}
    read = (between.offsets_read(offset) if between else [offset] for offset in new.offsets)
    return (
        np.array([(index, order[each]) for index, offsets in enumerate(read) for each in offsets], int).reshape(-1, 2).T
    )


@lru_cache(maxsize=64)
def _grouped(offsets: tuple[int, ...], labels: tuple[int, ...], count: int) -> Classes:
    groups: list[list[int]] = [[] for _ in range(count)]
    for offset, label in zip(offsets, labels, strict=True):
        groups[label].append(offset)
    return tuple(map(tuple, groups))

"""Rows of a covariance matrix, with their jackknife errors."""

import numpy as np

from gmdist.stats.jackknife import BLOCKS, blocks_of, jackknife, replicates
from gmdist.stats.moments import Extent
from gmdist.stats.reduction import Statistic


def covariance_rows(extents: list[Extent], rows: slice) -> Statistic[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The covariances of the columns in `rows` with every column, and their standard errors."""
    centres, units = np.array([each.mean for each in extents]), np.array([each.unit for each in extents])
    varies = np.array([each.std > 0 for each in extents])

    def add_up(x: np.ndarray, start: int) -> list[np.ndarray]:
        """For each block: its count, and the sums and products of its standardised columns."""
        blocks, by_block = blocks_of(start, len(x)), []
        for block in range(BLOCKS):
            y = (x[blocks == block] - centres) / units
            by_block.append((float(len(y)), y.sum(axis=0), y[:, rows].T @ y))
        return [np.stack(each) for each in zip(*by_block, strict=True)]

    def finish(by_block: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        counts, sums, products = map(replicates, by_block)
        n = counts[:, None, None]
        values = (products - sums[:, rows, None] * sums[:, None, :] / np.maximum(n, 1)) / np.maximum(n - 1, 1)
        scale = np.outer(units[rows], units)
        # Two columns may be nonzero together so rarely that no sample shows it. One such sample would add about 1/n.
        least = np.outer(varies[rows], varies) / counts[0]
        return values[0] * scale, np.maximum(jackknife(values, counts)[1], 2 * least) * scale

    return Statistic(add_up, finish)

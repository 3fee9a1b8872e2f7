"""Which training rows the marginal likelihood should see."""

import numpy as np

#: Inputs are discrete if no column has more values than this.
_MOST_LEVELS = 20
#: Repeated inputs are separate readings if more than this share of them have targets that differ.
_DISAGREEING = 0.1


def independent_rows(x: np.ndarray, y: np.ndarray, *, drop_copies: bool) -> np.ndarray:
    """Their indices, in an order that looks random but does not depend on the order that they came in.

    Copies of a row, as in a resampled or twice-joined table, would prove the noise to be zero, and so can be dropped.
    """
    x = x[:, np.lexsort(np.quantile(x, np.linspace(0, 1, 65), axis=0, method="lower"))]  # nor on that of the columns
    _, first_of_x, x_group = np.unique(x, axis=0, return_index=True, return_inverse=True)
    _, first_of_xy, xy_group = np.unique(np.c_[x_group, y], axis=0, return_index=True, return_inverse=True)
    repeated, disagreeing = (np.sum(np.bincount(groups) > 1) for groups in (x_group, x_group[first_of_xy]))
    # Discrete inputs repeat by themselves, and if their targets then agree, the noise really is zero.
    are_readings = disagreeing > _DISAGREEING * repeated or (
        len(x) > 2 * len(first_of_x) and _is_discrete(x[first_of_x])
    )
    rows = first_of_xy if drop_copies and not are_readings else np.argsort(xy_group)
    return np.random.default_rng(0).permutation(rows)


def _is_discrete(x: np.ndarray) -> bool:
    return all(len(np.unique(column)) <= _MOST_LEVELS for column in x.T)

"""Which training rows the marginal likelihood should see."""

import numpy as np

from gmdist.inference.copies import originals


def independent_rows(x: np.ndarray, y: np.ndarray, *, drop_copies: bool) -> np.ndarray:
    """Their indices, in an order that looks random but does not depend on the order that they came in.

    Copies of a row would prove the noise to be zero, and so can be dropped.
    """
    # Columns are sorted by their quantiles, so that their own order does not matter either.
    quantiles = np.quantile(x, np.linspace(0, 1, 65), axis=0, method="lower")
    x = x[:, np.lexsort(quantiles)]
    rows = np.lexsort([*y.T[::-1], *x.T[::-1]])
    if drop_copies:
        x = x[rows]
        rows = rows[np.unique(originals(x, y[rows]))]
    return np.random.default_rng(0).permutation(rows)

"""A few values that the user's code gives. They notice what its source does not show: a library, a file, a setting."""

from collections.abc import Mapping, Sequence

import numpy as np

Witnesses = Mapping[str, Sequence[float]]


def first_that_differs(known: Witnesses, found: Witnesses) -> str | None:
    """The name of one that both have, with other values."""
    for name in filter(known.__contains__, found):
        was, now = np.array(known[name]), np.array(found[name])
        # Another processor rounds differently.
        if was.shape != now.shape or not np.allclose(now, was, rtol=1e-3, atol=1e-4 * np.abs(was).mean()):
            return name
    return None

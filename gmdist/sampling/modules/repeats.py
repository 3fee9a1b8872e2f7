"""Whether a stretch of draws occurs twice, as it does when two processes start one generator from the same seed."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gmdist.errors import GmdistError

#: This many different draws in the same order do not recur by chance, even if outputs take few values.
_STRETCH = 12
#: One stretch in this many is kept. Its contents decide, so a repeat is kept wherever the first was.
_THINNING = 4


def _odd_numbers(count: int) -> np.ndarray:
    return np.random.default_rng(0).bit_generator.random_raw(count) | np.uint64(1)


def _mixed(words: np.ndarray) -> np.ndarray:
    """One word from each row. The shift lets a float's leading bits reach the low ones."""
    return (words ^ (words >> np.uint64(32))) @ _odd_numbers(words.shape[1])


def stretch_digests(x: np.ndarray) -> np.ndarray:
    """Of consecutive draws over (sample, ...)."""
    if len(x) < _STRETCH:
        return np.empty(0, np.uint64)
    stretches = sliding_window_view(
        _mixed(np.ascontiguousarray(x, float).reshape(len(x), -1).view(np.uint64)), _STRETCH
    )
    digests = _mixed(stretches)
    kept = digests < 2**64 // _THINNING
    all_differ = np.diff(np.sort(stretches[kept], axis=1), axis=1).all(axis=1)
    return np.asarray(digests[kept][all_differ])


def refuse_repeats(digests: np.ndarray) -> None:
    if len(np.unique(digests)) < len(digests):
        raise GmdistError(
            "factory: its draws repeat themselves, since it uses a generator that is seeded; "
            "draw from torch's, NumPy's or Python's global generator, and set no seed"
        )

"""E φ(u)φ(v) by quadrature, wherever φ bends or jumps and however near to ±1 the correlation c is.

u and v are a shared Gaussian plus one of their own each: u = √(p|c|) G + √(p(1 − |c|)) G₁, and so for ±v. So the mean
is one integral over G, of two blurred copies of φ. Those are fitted once for each octave of the blur's width.
"""

import math
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from gmdist.errors import GmdistError
from gmdist.network import Activation
from gmdist.network.derivative import derivative
from gmdist.runtime.floats import FLOAT64_NORMS
from gmdist.theory.kernels import dual_loops, pieces
from gmdist.theory.kernels.pieces import Pieces

#: The range of log variances that is served. Beyond it, φ is taken to keep its shape.
LOG_VARIANCES = (-40, 40)
#: The starting edges of φ's pieces. They reach beyond all that those variances do.
_LADDER = 8.0 ** np.arange(-13, 13)
#: Beside a kink or a jump, the starting edges of a blurred copy, in widths of the blur.
_BESIDE_A_BREAK = np.array([-8, -4, -2, -1, 1, 2, 4, 8])
#: At c = ±1 this stands for 1 − |c|. It moves the mean by about 1e-11 for a jump, and by nothing otherwise.
_LEAST_GAP = 1e-22
#: For a function that vanishes around zero, this share of q/(1 + q) is added to E φ², so that it has a logarithm.
_LEAST_POWER = 1e-24
_ONE = Pieces(np.array([-1e300, 1e300]), np.eye(1, pieces.ORDER)[None], math.inf)


class Fitted(NamedTuple):
    pieces: Pieces
    #: Where φ is known to bend or jump, and zero.
    breaks: np.ndarray
    #: The largest |φ| between −1 and 1.
    size: float


@lru_cache(maxsize=32)
def fitted(activation: Activation) -> Fitted:
    def function(z: np.ndarray) -> np.ndarray:
        return activation.function(torch.from_numpy(z)).nan_to_num().clamp(-1e140, 1e140).numpy()[:, None]

    breaks = np.array([0.0, *activation.jumps, *_kinks(activation)])
    edges = np.unique(np.r_[-_LADDER, _LADDER, breaks])
    size = float(abs(function(np.linspace(-1, 1, 64)[None])).max())
    return Fitted(pieces.fit(function, edges, size), breaks, size)


def _kinks(activation: Activation) -> tuple[float, ...]:
    """Away from zero, where they are known. The fit would find them too, but with some twenty pieces for each."""
    if not activation.smooth and not activation.almost_everywhere:
        with suppress(GmdistError):  # φ may have a kernel where φ′ has none
            slope = derivative(activation)
            return slope.jumps if slope else ()
    return ()


def _at(mean: np.ndarray | float, std: np.ndarray | float, y: np.ndarray | float = 0.0) -> np.ndarray:
    return np.stack(np.broadcast_arrays(mean, std, y), axis=-1).reshape(-1, 3)


def _mean_products(first: Pieces, at: np.ndarray, second: Pieces, at2: np.ndarray) -> np.ndarray:
    return dual_loops.mean_products(first.edges, first.coefficients, at, second.edges, second.coefficients, at2)


def mean_product_of_multiples(activation: Activation, std: np.ndarray, std2: np.ndarray) -> np.ndarray:
    """E φ(std G) φ(std₂ G)."""
    function = fitted(activation).pieces
    return _mean_products(function, _at(0.0, std), function, _at(0.0, std2))


def powers(activation: Activation, log_variances: np.ndarray) -> np.ndarray:
    """E φ², held above zero."""
    std = np.exp(np.r_[LOG_VARIANCES[0], log_variances] / 2)
    means = mean_product_of_multiples(activation, std, std)
    vanishes = means[0] < FLOAT64_NORMS[0]
    return (means + vanishes * _LEAST_POWER * std**2 / (1 + std**2))[1:]


@lru_cache(maxsize=512)
def _blurred(activation: Activation, octave: int, reach: int) -> Pieces:
    """E φ(x + sG) for |x| up to 4^reach, and s = 2^(octave + (y − 1)/2), which is in the octave below 2^octave."""
    (function, breaks, size), width, end = fitted(activation), 2.0**octave, 4.0**reach
    blurs = width * 2 ** ((pieces.nodes(pieces.ORDER)[:, None] - 1) / 2)

    def blurred(x: np.ndarray) -> np.ndarray:
        at = _at(x[:, None], blurs)
        return _mean_products(function, at, _ONE, at).reshape(len(x), len(blurs), -1)

    edges = np.r_[function.edges, (breaks[:, None] + width * _BESIDE_A_BREAK).ravel()]
    return pieces.fit(blurred, np.unique(((edges / width).round() * width).clip(-end, end)), size)


def groups(keys: np.ndarray) -> list[np.ndarray]:
    """The places of each distinct key, for whole numbers from zero."""
    order = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")  # short ones are sorted by radix
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def correlations(activation: Activation, sign: int, angles: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Of φ(u) with φ(v), where c = sign cos(angle). `logs` are the log variances, over (u or v, entry)."""
    gaps, stds = np.maximum(2 * np.sin(angles / 2) ** 2, _LEAST_GAP), np.exp(logs / 2)
    shared = stds * np.sqrt(np.maximum(1 - gaps, _LEAST_GAP)) * [[1], [sign]]
    log_blurs = np.log2(stds * np.sqrt(gaps))
    octaves, reaches = np.ceil(log_blurs).astype(int), np.ceil(np.log2(stds * dual_loops.REACH) / 2).astype(int)
    at = _at(0.0, shared, 2 * (log_blurs - octaves) + 1).reshape(2, -1, 3)
    means = np.empty(len(angles))
    for group in groups(flat_keys(np.r_[octaves, reaches])):
        u, v = (_blurred(activation, int(octaves[side, group[0]]), int(reaches[side, group[0]])) for side in (0, 1))
        means[group] = _mean_products(u, at[0, group], v, at[1, group])
    # The powers come from the same pieces, so that the fit's error does not part nearly equal inputs.
    distinct, places = np.unique(logs, return_inverse=True)
    sizes = np.sqrt(powers(activation, distinct))[places].reshape(2, -1)
    return means / sizes[0] / sizes[1]


def flat_keys(indices: np.ndarray) -> np.ndarray:
    """One whole number for each column of whole numbers."""
    shifted = indices - indices.min(axis=1, keepdims=True)
    return np.asarray(np.ravel_multi_index(tuple(shifted), shifted.max(axis=1) + 1))

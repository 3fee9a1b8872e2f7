"""Random weights in SIMD lanes, for the fused CPU kernel.

A stream is an SFC32 generator whose 128 bits of state are one output of Philox4x32-10. The counter makes any
stream reachable at once, and SFC32 then gives a word for a tenth of Philox's work.

Philox is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (SC 2011). SFC32 is Chris
Doty-Humphrey's Small Fast Chaotic generator, from PractRand. `network/laws.py` gives the sources of the laws' formulas.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from numpy import float32, uint32, uint64
from scipy.special import erfinv

from gmdist.network import Law
from gmdist.network.laws import CUT_MASS, CUT_STD
from gmdist.runtime.elementary import ONE_BITS, exp2m1, fit, log, polynomial, quarter_sine
from gmdist.runtime.jit import INLINE, inline
from gmdist.runtime.lanes import convert, sqrt, view

#: Philox's two multipliers, and what each round adds to the two words of its key.
_MULTIPLIER_0, _MULTIPLIER_1 = 0xD2511F53, 0xCD9E8D57
_KEY_STEP_0, _KEY_STEP_1 = 0x9E3779B9, 0xBB67AE85


@inline
def _multiply(word: Any, factor: int) -> Any:
    """The high and the low word of the product."""
    product = convert(word, uint64) * factor
    return convert(product >> 32, uint32), word * factor


@inline
def philox(c0: Any, c1: Any, c2: Any, c3: Any, key0: int, key1: int) -> Any:
    """Four random words, from a counter of four and a key of two."""
    for step in range(10):
        high0, low0 = _multiply(c0, _MULTIPLIER_0)
        high1, low1 = _multiply(c2, _MULTIPLIER_1)
        c0, c1, c2, c3 = (
            high1 ^ c1 ^ (key0 + step * _KEY_STEP_0),
            low1,
            high0 ^ c3 ^ (key1 + step * _KEY_STEP_1),
            low0,
        )
    return c0, c1, c2, c3


@inline
def next_word(state: Any) -> Any:
    """One step of SFC32: the next state, and a random word."""
    a, b, c, counter = state
    word = a + b + counter
    return (b ^ (b >> 9), c + (c << 3), ((c << 21) | (c >> 11)) + word, counter + 1), word


def _cut_quantile_ratio(w: np.ndarray) -> np.ndarray:
    x = np.sqrt(-np.expm1(-w))
    return erfinv(x) / x * math.sqrt(2) / CUT_STD


#: cos(πx/2) / (1 − x²), in powers of x².
_COSINE = fit(lambda s: np.cos(np.sqrt(s) * math.pi / 2) / (1 - s), 0, 1, 4)
#: The truncated normal's quantile over x, where x is its erf, in powers of w = −log(1 − x²).
CUT_QUANTILE = fit(_cut_quantile_ratio, 0, -math.log1p(-(CUT_MASS**2)), 6)
#: The largest float32 below 1.
BELOW_ONE = 1 - 2.0**-24


@inline
def _unit(word: Any) -> Any:
    """Uniform on (0, 1), from the top 31 bits."""
    return (convert(word >> 1, float32) + 0.5) * (2.0**-31 * BELOW_ONE)


@inline
def _centred(word: Any) -> Any:
    """Uniform on (−1, 1)."""
    return convert(word | 1, float32) * (2.0**-31 * BELOW_ONE)


@inline
def _signed(x: Any, word: Any) -> Any:
    """x with its sign flipped by the word's lowest bit."""
    return view(view(x, uint32) ^ (word << 31), float32)


@inline
def _two_words(state: Any) -> Any:
    state, first = next_word(state)
    state, second = next_word(state)
    return state, first, second


@inline
def _cut_normal(word: Any) -> Any:
    x = _centred(word) * CUT_MASS
    return x * polynomial(0.0 - log((1.0 - x) * (1.0 + x)), CUT_QUANTILE)


@inline
def _student(state: Any, dof: float, low_bits: Any) -> Any:
    """Bailey's polar method."""
    state, radial, angular = _two_words(state)
    # 47 bits of radius, because a polynomial tail keeps part of its variance beyond 2⁻³¹.
    u = (convert(radial >> 1, float32) + (convert(low_bits, float32) + 0.5) * 2.0**-16) * (2.0**-31 * BELOW_ONE)
    return state, sqrt(exp2m1(log(u) * (-2 / dof / math.log(2))) * (dof - 2)) * quarter_sine(_centred(angular))


# A law is a type of its own, so that each gets its own machine code, compiled when it is first used.
# `pair` gives two weights, which have variance 1 once multiplied by `unit`.
class Uniform(NamedTuple):
    unit: float = math.sqrt(3) * 2.0**-31

    def pair(law: Any, state: Any) -> Any:
        state, first, second = _two_words(state)
        return state, convert(first, float32), convert(second, float32)


class Normal(NamedTuple):
    unit: float = 1.0

    def pair(law: Any, state: Any) -> Any:
        # Box and Muller's method, on a half circle. A spare bit then chooses the half.
        state, radial, angular = _two_words(state)
        radius, x = sqrt(log(_unit(radial)) * -2.0), _centred(angular)
        cosine = (1.0 - x * x) * polynomial(x * x, _COSINE)
        return state, radius * quarter_sine(x), _signed(radius * cosine, radial)


class Rademacher(NamedTuple):
    unit: float = 1.0

    def pair(law: Any, state: Any) -> Any:
        state, word = next_word(state)
        # The word's highest and lowest bits, each as the sign bit of 1.0.
        return state, view((word & 0x80000000) | ONE_BITS, float32), view((word << 31) | ONE_BITS, float32)


class Laplace(NamedTuple):
    unit: float = math.sqrt(0.5)

    def pair(law: Any, state: Any) -> Any:
        state, first, second = _two_words(state)
        return state, _signed(log(_unit(first)), first), _signed(log(_unit(second)), second)


class TruncatedNormal(NamedTuple):
    unit: float = 1.0

    def pair(law: Any, state: Any) -> Any:
        state, first, second = _two_words(state)
        return state, _cut_normal(first), _cut_normal(second)


class StudentT(NamedTuple):
    dof: float
    unit: float = 1.0

    def pair(law: Any, state: Any) -> Any:
        state, spare = next_word(state)
        state, first = _student(state, law.dof, spare >> 16)
        state, second = _student(state, law.dof, spare & 0xFFFF)
        return state, first, second


def next_pair(law: Any, state: Any) -> Any:
    """The next state and two weights. Compiled code only."""
    raise NotImplementedError


@overload(next_pair, jit_options=INLINE)
def _next_pair(law: Any, state: Any) -> Any:
    return law.instance_class.pair


_FAMILIES = {
    "uniform": Uniform(),
    "normal": Normal(),
    "rademacher": Rademacher(),
    "laplace": Laplace(),
    "truncated_normal": TruncatedNormal(),
}


def compiled_law(law: Law) -> Any:
    return StudentT(law.tail_index) if law.family == "student_t" else _FAMILIES[law.family]

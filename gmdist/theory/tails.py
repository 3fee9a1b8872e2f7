"""Whether a number of networks is enough for an error bar, judged by theory and not by the sample.

A sample that has missed the tail looks well behaved, and is the very one whose error bar is wrong. An estimate is a
mean of terms, and one sample in twenty misses the largest 3/n of their law. So its error bar is trusted when missing
those moves the mean by little, in units of the standard error that the rest would give.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gmdist.network import Activation, Chain
from gmdist.runtime.jit import kernel
from gmdist.theory.atoms import LOG_ZERO, Atoms
from gmdist.theory.scale_chain import log_mean_square, scales

_MISSED_DRAWS = 3
#: In standard errors. For the variance of Gaussian outputs, this asks for about 90 draws.
_MOST_SHIFT = 1.8
#: A relative variance below this is under the arithmetic's own error.
RELATIVE_SPREAD_FLOOR = 1e-13


class Trust(NamedTuple):
    """For a variable x: whether the error bars of these estimates hold."""

    mean: bool
    #: Var x, for a conditional variance; the kurtosis, for the square of an output.
    spread: bool


class Verdicts(NamedTuple):
    #: Of Y², V, U and the last hidden layer's q.
    output: Trust
    mixing: Trust
    readout: Trust
    preactivation: Trust
    #: Of z² in each hidden layer, and of its conditional variance, if they were asked for.
    layers: list[Trust]
    layer_kernels: list[Trust]
    #: For a chain: of the logarithms of those conditional variances, and last of the readout's.
    logarithms: Sequence[Trust] = ()


def verdicts(chain: Chain, row: np.ndarray | None, n: int, *, by_layer: bool) -> Verdicts:
    """At one input, which is None if it is redrawn."""
    if row is None:
        return _verdicts(chain, chain.nonlinearity, 1, None, 1.0, n, by_layer)
    peak = float(np.abs(row).max())
    squares = (row / (peak or 1.0)) ** 2
    # Rounded, so that many inputs share a few chains.
    log_norm = round(8 * (2 * math.log(peak) + math.log(squares.sum()))) / 8 if peak else LOG_ZERO
    concentration = 2.0 ** round(math.log2(squares @ squares / squares.sum() ** 2)) if peak else 1.0
    return _verdicts(chain, chain.nonlinearity, len(row), log_norm, concentration, n, by_layer)


@lru_cache(maxsize=1024)
def _verdicts(
    chain: Chain,
    activation: Activation,  # a name can come to mean another function
    features: int,
    log_norm: float | None,
    concentration: float,
    n: int,
    by_layer: bool,
) -> Verdicts:
    *hidden, readout = scales(chain, features, log_norm, concentration)
    q = hidden[-1].q
    return Verdicts(
        of_a_unit(readout.squares(), n),
        of_a_variance(Atoms(log_mean_square(activation, q.logs), q.masses), n),
        of_a_variance(readout.q, n),
        of_a_variance(q, n),
        [of_a_unit(scale.squares(), n) for scale in hidden if by_layer],
        [of_a_variance(scale.q, n) for scale in hidden if by_layer],
        [_of_a_logarithm(scale.q, n) for scale in [*hidden * by_layer, readout]],
    )


def of_a_unit(law: Atoms, n: int) -> Trust:
    """From the law of its square."""
    squares, masses = law.relative(), law.masses
    # A draw moves the kurtosis κ by z⁴ − 2κz², in standard units.
    influence = squares * (squares - 2 * (masses @ squares**2))
    has_mean = _tail_is_seen(squares, masses, n)
    return Trust(has_mean, has_mean and _tail_is_seen(influence, masses, n))


def of_a_variance(law: Atoms, n: int) -> Trust:
    """From the law of a conditional variance, such as q."""
    values = law.relative()
    has_mean = _tail_is_seen(values, law.masses, n, least_error=1e-3 / math.sqrt(n))
    return Trust(has_mean, has_mean and _tail_is_seen((values - 1) ** 2, law.masses, n, RELATIVE_SPREAD_FLOOR))


def _of_a_logarithm(law: Atoms, n: int) -> Trust:
    """Among the networks that are not dead. Here the far tail is the lower one, such as a tiny bias on a dead layer."""
    is_alive = law.logs > LOG_ZERO / 2
    alive = law.masses[is_alive].sum()
    if n * alive <= _MISSED_DRAWS:
        return Trust(mean=False, spread=False)
    masses = law.masses[is_alive] / alive
    gaps = law.logs[is_alive] - masses @ law.logs[is_alive]
    has_mean = _tail_is_seen(gaps, masses, n * alive)
    return Trust(has_mean, has_mean and _tail_is_seen(gaps**2, masses, n * alive))


def _tail_is_seen(terms: np.ndarray, masses: np.ndarray, n: float, least_error: float = 1e-12) -> bool:
    largest_first = np.argsort(-np.abs(terms - masses @ terms))
    shift, variance = _without_the_first(terms[largest_first], masses[largest_first], _MISSED_DRAWS / n)
    return bool(abs(shift) <= _MOST_SHIFT * max(math.sqrt(variance / n), least_error))


@kernel
def _without_the_first(terms: np.ndarray, masses: np.ndarray, missed: float) -> tuple[float, float]:
    """How far the mean moves when this much of the mass is missed, and the variance of the rest."""
    rest, whole_mean, mean, variance = np.empty(len(terms)), 0.0, 0.0, 0.0
    to_miss = missed
    for i in range(len(terms)):
        rest[i] = max(masses[i] - to_miss, 0.0) / (1 - missed)
        to_miss = max(to_miss - masses[i], 0.0)
        whole_mean, mean = whole_mean + masses[i] * terms[i], mean + rest[i] * terms[i]
    for i in range(len(terms)):
        if rest[i]:
            variance += rest[i] * (terms[i] - mean) ** 2
    return mean - whole_mean, variance

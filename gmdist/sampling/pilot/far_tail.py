"""The tail that splitting cannot reach, from a Markov chain of the size whose steps are measured.

In a wide SiLU network, the few that escape collapse may be one in 10⁴⁰ and still carry the variance. So some typical
states are scaled to a ladder of sizes and taken through the step. At each rung that gives the mean and the variance of
the next size, and a gamma law with those moments, which is exact for a normal layer, supplies the tail.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gmdist.network.layers.sequence import Step
from gmdist.sampling.pilot.stepper import LOG_RANGE, Stepper, log_sizes
from gmdist.theory.atoms import Atoms

_BINS = 48
#: Rungs are this far apart in asinh(log size / 2): closest at a size of 1, where activations bend.
_RUNG_STEP = 0.6
#: The standard normal, on a grid that reaches far to the right.
_NODES = np.arange(-4.0, 15.0)
_MASSES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


def law_after(stepper: Stepper, step: Step, law: Atoms, typical: Tensor) -> Atoms:
    """The law of the size after a step, from that before it and some typical states."""
    own = log_sizes(typical, step.shape)
    to_size_1 = torch.from_numpy(np.exp(-np.maximum(own, -LOG_RANGE) / 2)).view(1, -1, *[1] * (typical.ndim - 2))
    logs = np.clip(law.logs, -LOG_RANGE, LOG_RANGE)
    rungs = _rungs(logs, law.masses)
    reached = stepper.sizes_from(step, typical * to_size_1, rungs)
    tops = reached.max(1)
    sizes = np.exp(reached - tops[:, None])
    means = sizes.mean(1)
    log_means = np.maximum(tops + np.log(means), -LOG_RANGE)
    spreads = np.interp(logs, rungs, sizes.var(1, ddof=1) / means**2)
    after = np.interp(logs, rungs, log_means)[:, None] + _log_gamma(spreads)
    return Atoms(after.ravel(), np.outer(law.masses, _MASSES).ravel()).compressed(_BINS)


def with_tail_of(law: Atoms, other: Atoms, probability: float) -> Atoms:
    """With the other's largest values added, which have this much mass in all."""
    order = np.argsort(-other.logs)
    masses = np.diff(np.minimum(np.cumsum(other.masses[order]), probability), prepend=0.0)
    logs = np.concatenate([law.logs, other.logs[order][masses > 0]])
    return Atoms(logs, np.concatenate([law.masses * (1 - probability), masses[masses > 0]]))


def _rungs(logs: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """From the low end of the bulk to the top."""
    order = np.argsort(logs)
    lowest = logs[order][np.searchsorted(np.cumsum(masses[order]), 0.01)]
    low, high = math.asinh(lowest / 2), math.asinh(logs.max() / 2)
    return 2 * np.sinh(np.linspace(low, high, 1 + math.ceil((high - low) / _RUNG_STEP)))


def _log_gamma(spreads: np.ndarray) -> np.ndarray:
    """Over (spread, node): gamma laws of mean 1 and these variances, by Wilson and Hilferty's cube of a normal."""
    ninths = np.minimum(spreads, 4)[:, None] / 9
    cubes = np.maximum(1 - ninths + _NODES * np.sqrt(ninths), 0.05) ** 3
    return np.log(cubes / (cubes @ _MASSES)[:, None])

"""The tail that splitting cannot reach, from a Markov chain of the size whose steps are measured.

In a wide SiLU network, the few that escape collapse may be one in 10⁴⁰ and still carry the variance. So some typical
states are scaled to a ladder of sizes and taken through the step. At each rung that gives the mean and the variance of
the next size, and a gamma law with those moments, which is exact for a normal layer, supplies the tail.
"""

import numpy as np
import torch
from torch import Tensor

from gmdist.network.layers.sequence import Step
from gmdist.sampling.pilot.splitting import DEEPEST
from gmdist.sampling.pilot.stepper import LOG_RANGE, Stepper, log_sizes
from gmdist.theory.atoms import Atoms

#: The log sizes of the ladder. They are closest at a size of 1, where activations bend.
_RUNGS = np.array([-14, -7, -4, -2.5, -1.5, -0.7, 0, 0.7, 1.5, 2.5, 4, 7, 14])
#: A bin spans at most this much of asinh(log size / 2), and of √(−2 log p), where p is the chance of a larger size.
_BIN_STEP, _BIN_STEP_IN_RARITY = 0.2, 0.35
#: Against exact chains of SiLU, log p came out up to a fifth too low. So this share of it is believed.
_BELIEVED = 0.75
#: The standard normal, on a grid that reaches far to the right.
_NODES = np.arange(-4.0, 15.0)
_MASSES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


def law_after(stepper: Stepper, step: Step, law: Atoms, typical: Tensor) -> Atoms:
    """The law of the size after a step, from that before it and some typical states."""
    own = log_sizes(typical, step.shape)
    to_size_1 = torch.from_numpy(np.exp(-np.maximum(own, -LOG_RANGE) / 2)).view(1, -1, *[1] * (typical.ndim - 2))
    logs = np.clip(law.logs, -LOG_RANGE, LOG_RANGE)
    lowest, highest = log_quantile(Atoms(logs, law.masses), 0.01), logs.max()
    rungs = np.unique([lowest, *_RUNGS[(lowest < _RUNGS) & (highest > _RUNGS)], highest])
    reached = stepper.sizes_from(step, typical * to_size_1, rungs)
    tops = reached.max(1)
    sizes = np.exp(reached - tops[:, None])
    means = sizes.mean(1)
    log_means = np.maximum(tops + np.log(means), -LOG_RANGE)
    spreads = np.interp(logs, rungs, sizes.var(1, ddof=1) / means**2)
    after = np.interp(logs, rungs, log_means)[:, None] + _log_gamma(spreads)
    return _compressed(after.ravel(), np.outer(law.masses, _MASSES).ravel())


def with_tail_of(law: Atoms, other: Atoms, probability: float) -> Atoms:
    """With the other's largest values added, which have this much mass in all."""
    order = np.argsort(-other.logs)
    above = np.cumsum(other.masses[order])
    above = np.maximum(above, DEEPEST * (above / DEEPEST) ** _BELIEVED)  # which raises only those beyond DEEPEST
    masses = np.diff(np.minimum(above, probability), prepend=0.0)
    logs = np.concatenate([law.logs, other.logs[order][masses > 0]])
    return Atoms(logs, np.concatenate([law.masses * (1 - probability), masses[masses > 0]]))


def log_quantile(law: Atoms, probability: float) -> float:
    order = np.argsort(law.logs)
    return float(law.logs[order][np.searchsorted(np.cumsum(law.masses[order]), probability)])


def _compressed(logs: np.ndarray, masses: np.ndarray) -> Atoms:
    """A bin that spanned many decades of probability would lose its largest values, which are those that escape."""
    order = np.argsort(-logs)
    logs, masses = logs[order], masses[order]
    above = np.clip(np.cumsum(masses), 1e-300, 1)
    places = np.sqrt(-2 * np.log(above)) / _BIN_STEP_IN_RARITY + np.arcsinh(logs / 2) / _BIN_STEP
    return Atoms(logs, masses).compressed_into((places - places[-1]).astype(np.int64))


def _log_gamma(spreads: np.ndarray) -> np.ndarray:
    """Over (spread, node): gamma laws of mean 1 and these variances, by Wilson and Hilferty's cube of a normal."""
    ninths = np.minimum(spreads, 4)[:, None] / 9
    cubes = np.maximum(1 - ninths + _NODES * np.sqrt(ninths), 0.05) ** 3
    return np.log(cubes / (cubes @ _MASSES)[:, None])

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
#: A bin spans at most this much of asinh(log size / 2).
_BIN_STEP = 0.2
#: Against exact chains of SiLU, log p came out up to a fifth too low. So this share of it is believed.
_BELIEVED = 0.75
#: Networks rarer than this are taken to have positions that are alike.
_RARE = 1e-5
#: The standard normal, on a grid that reaches far to the right.
_NODES = np.arange(-4.0, 15.0)
_MASSES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


def law_after(stepper: Stepper, step: Step, law: Atoms, typical: Tensor) -> Atoms:
    """The law of the size after a step, from that before it and some typical states."""
    logs = np.clip(law.logs, -LOG_RANGE, LOG_RANGE)
    law = Atoms(logs, law.masses)
    lowest, highest = log_quantile(law, 0.01), logs.max()
    rungs = np.unique([lowest, *_RUNGS[(lowest < _RUNGS) & (highest > _RUNGS)], highest])
    log_means, spreads = (np.interp(logs, rungs, each) for each in _measured(stepper, step, typical, rungs))
    if step.shape.positions:
        # Positions average each other's chance, unless they are alike. In the networks that climb furthest, they are.
        rungs = np.unique(rungs[[0, len(rungs) // 2, -1]])
        if_alike = np.interp(logs, rungs, _measured(stepper, step, _with_like_positions(typical), rungs)[1])
        spreads = np.where(logs > log_quantile(law, 1 - _RARE), np.maximum(spreads, if_alike), spreads)
    after = log_means[:, None] + _log_gamma(spreads)
    return _compressed(after.ravel(), np.outer(law.masses, _MASSES).ravel())


def _measured(stepper: Stepper, step: Step, states: Tensor, rungs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each rung: the log of the mean of the next size, and its relative variance."""
    own = np.maximum(log_sizes(states, step.shape), -LOG_RANGE)
    to_size_1 = torch.from_numpy(np.exp(-own / 2)).view(1, -1, *[1] * (states.ndim - 2))
    reached = stepper.sizes_from(step, states * to_size_1, rungs)
    tops = reached.max(1)
    sizes = np.exp(reached - tops[:, None])
    means = sizes.mean(1)
    return np.maximum(tops + np.log(means), -LOG_RANGE), sizes.var(1, ddof=1) / means**2


def _with_like_positions(states: Tensor) -> Tensor:
    """Each network's largest position, at every position."""
    flat = states.flatten(3)
    largest = flat.square().sum(2, keepdim=True).argmax(3, keepdim=True)
    return flat.take_along_dim(largest, 3).expand_as(flat).reshape(states.shape)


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
    law = Atoms(logs, masses)
    places = law.rarities() + np.arcsinh(logs / 2) / _BIN_STEP
    return law.compressed_into((places - places.min()).astype(np.int64))


def _log_gamma(spreads: np.ndarray) -> np.ndarray:
    """Over (spread, node): gamma laws of mean 1 and these variances, by Wilson and Hilferty's cube of a normal."""
    ninths = np.minimum(spreads, 4)[:, None] / 9
    cubes = np.maximum(1 - ninths + _NODES * np.sqrt(ninths), 0.05) ** 3
    return np.log(cubes / (cubes @ _MASSES)[:, None])

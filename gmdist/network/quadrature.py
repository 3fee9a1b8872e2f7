"""Expectations over a law, and over a Gaussian plus a bias, by double-exponential quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from gmdist.compute import one_torch_thread
from gmdist.network.laws import Law

if TYPE_CHECKING:
    from torch import Tensor

_GAUSSIAN_REACH = 10.0


@cache
def unit_rule(step: float) -> tuple[np.ndarray, np.ndarray]:
    """Tanh-sinh nodes on (0, 1). They crowd at both ends, where kinks and tails are put."""
    u = np.arange(-3.3, 3.3 + step / 2, step)
    stretched = math.pi * np.sinh(u)
    weights = np.cosh(u) / np.cosh(stretched / 2) ** 2
    return 1 / (1 + np.exp(-stretched)), weights / weights.sum()


@cache
def law_rule(law: Law, step: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for E f(X), with X from `law`."""
    if law.lattice:
        return np.array([-1.0, 1.0]), np.array([0.5, 0.5])
    nodes, weights = unit_rule(step)
    upper = law.upper_quantile(nodes / 2)
    return np.r_[-upper, upper], np.r_[weights, weights] / 2


def characteristic_function(law: Law, t: np.ndarray) -> np.ndarray:
    if law.characteristic is not None:
        return law.characteristic(t)
    nodes, weights = law_rule(law, 0.04)
    half = len(nodes) // 2  # the law is symmetric
    return np.cos(t[..., None] * nodes[half:]) @ (2 * weights[half:])


def bias_rule(law: Law, variance: float) -> tuple[np.ndarray, np.ndarray, float]:
    """A bias as shifts with their weights, plus the variance of a Gaussian."""
    if law.rotation_invariant or not variance:
        return np.zeros(1), np.ones(1), variance
    nodes, weights = law_rule(law)
    return nodes * math.sqrt(variance), weights, 0.0


def _gaussian_mean(
    function: Callable[[Tensor], Tensor], shift: np.ndarray, variance: np.ndarray, smooth: bool
) -> np.ndarray:
    """E function(shift + √variance G), elementwise. A `smooth` function has a kink at zero at most."""
    import torch

    shift, std = shift[..., None], np.sqrt(variance)[..., None]
    nodes, weights = unit_rule(0.025 if smooth else 0.001)
    kink = np.clip(-shift / np.maximum(std, 1e-200), -_GAUSSIAN_REACH, _GAUSSIAN_REACH)
    total = np.zeros(kink.shape[:-1])
    for end in (-_GAUSSIAN_REACH, _GAUSSIAN_REACH):
        g = kink + (end - kink) * nodes
        values = function(torch.from_numpy(shift + std * g)).numpy()
        total += (values * np.exp(-g * g / 2) * np.abs(end - kink)) @ weights
    return total / math.sqrt(2 * math.pi)


def unit_mean(
    function: Callable[[Tensor], Tensor], variance: np.ndarray, bias: Law, bias_variance: float, smooth: bool = True
) -> np.ndarray:
    """E function(√variance G + b), for each variance."""
    shifts, weights, extra = bias_rule(bias, bias_variance)
    spread = variance + extra
    parts = np.array_split(shifts[:, None], min(len(shifts), 1 + len(shifts) * len(spread) // (64 if smooth else 2)))
    with one_torch_thread():  # torch's threads would wait on NumPy's
        return weights @ np.concatenate([_gaussian_mean(function, part, spread, smooth) for part in parts])

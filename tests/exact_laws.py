"""The exact output laws of two families of networks, by quadrature. They share no code with gmdist."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from tests.literal import ACTIVATIONS, CONTINUOUS

#: In standard deviations of the NNGP.
X = np.r_[0, np.geomspace(1e-7, 0.05, 200), np.arange(0.055, 8, 0.005), np.geomspace(8, 3000, 600)]


class ScaleMixture(NamedTuple):
    """N(0, v) mixed over v, with the rest of the mass at zero."""

    variances: np.ndarray
    masses: np.ndarray

    def sf(self, x):
        return special.ndtr(-np.divide.outer(x, np.sqrt(self.variances))) @ self.masses

    def pdf(self, x):
        return stats.norm.pdf(np.asarray(x)[..., None], scale=np.sqrt(self.variances)) @ self.masses


def relu_chain(widths):
    """Of unit variance, with normal weights and no bias. Each layer multiplies v by 2χ²(k)/d, with k binomial."""
    spread = np.sqrt(sum(5 / width for width in widths))
    low, high = (-12 * spread - spread**2 - 70 * (min(widths) < 60), 9 * spread)
    logs = np.linspace(low, high, 2048, endpoint=False)
    s, transform = 2 * np.pi * np.fft.rfftfreq(len(logs), logs[1] - logs[0]), 1
    for width in widths:
        alive = np.arange(max(int(width / 2 - 5 * width**0.5), 1), min(int(width / 2 + 5 * width**0.5), width) + 1)
        powers = special.loggamma(alive / 2 - 1j * s[:, None]) - special.gammaln(alive / 2)
        transform = transform * (
            np.exp(powers - 1j * s[:, None] * np.log(4 / width)) @ stats.binom.pmf(alive, width, 0.5)
        )
    return ScaleMixture(np.exp(logs), np.fft.irfft(transform * np.exp(1j * s * low)))


def _nodes(law, count=300):
    """Gauss's rule on each side of zero, stretched towards the tail."""
    if law == "rademacher":
        return np.array([-1.0, 1.0]), np.array([0.5, 0.5])
    (u, weights), reach = np.polynomial.legendre.leggauss(count), np.arcsinh(min(CONTINUOUS[law].isf(1e-16), 300))
    u = (u + 1) / 2 * reach
    masses = weights * np.cosh(u) * CONTINUOUS[law].pdf(np.sinh(u))
    return np.r_[-np.sinh(u), np.sinh(u)], np.r_[masses, masses] / (2 * masses.sum())


def _characteristic(law, t):
    if law.startswith("student_t"):
        dof = float(law[10:-1])
        z = np.maximum(np.sqrt(dof - 2) * np.abs(t), 1e-12)
        return special.kv(dof / 2, z) * z ** (dof / 2) / (special.gamma(dof / 2) * 2 ** (dof / 2 - 1))
    if law == "truncated_normal":
        nodes, masses = _nodes(law, 24)
        return np.cos(np.multiply.outer(t, nodes)) @ masses
    closed = {
        "normal": lambda: np.exp(-t * t / 2),
        "uniform": lambda: np.sinc(t * np.sqrt(3) / np.pi),
        "laplace": lambda: 2 / (2 + t * t),
        "rademacher": lambda: np.cos(t),
    }
    return closed[law]()


class OneLayer(NamedTuple):
    """A layer of `width` units with standard normal pre-activations, then a readout of these laws and variances."""

    width: int
    activation: str = "relu"
    weights: str = "normal"
    biases: str = "normal"
    bias_variance: float = 0.0

    @property
    def layers(self):
        """For gmdist, at the input 1."""
        readout = {"weights": self.weights, "biases": self.biases, "bias_variance": self.bias_variance}
        return [
            {"layer": "dense", "width": self.width, "weight_variance": 1.0},
            self.activation,
            {"layer": "dense", **readout},
        ]

    @property
    def variance(self):
        z, masses = _nodes("normal")
        return 2 * masses @ ACTIVATIONS[self.activation](z) ** 2 + self.bias_variance

    def sf(self, x):
        """By inverting the characteristic function, which is one unit's to the power of the width."""
        (z, masses), std, step = _nodes("normal", 100), np.sqrt(self.variance), 0.1
        t, x = np.arange(step / 2, 60, step) / std, np.asarray(x)
        sizes = np.sqrt(2 / self.width) * ACTIVATIONS[self.activation](z)
        transform = (_characteristic(self.weights, np.outer(t, sizes)) @ masses) ** self.width
        transform *= _characteristic(self.biases, t * np.sqrt(self.bias_variance))
        gap = np.sin(np.multiply.outer(x, t)) @ ((np.exp(-((t * std) ** 2) / 2) - transform) / t) * (step / std / np.pi)
        return special.ndtr(-x / std) + gap * (np.abs(x) < 25 * std)


def distances(sf, variance=1.0):
    """From a symmetric law, given its tail at x ≥ 0, to N(0, variance)."""
    gap = sf(X * np.sqrt(variance)) - special.ndtr(-X)
    return {
        "kolmogorov_nngp": np.abs(gap).max(),
        "wasserstein_nngp": 2 * np.trapezoid(np.abs(gap), X) * np.sqrt(variance),
        "tv_nngp": np.abs(np.diff(gap, prepend=0)).sum(),
    }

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


def joint_distances(network, inputs, kernel, count, rng, batches=8):
    """`mmd2_joint` and `mmd2_joint_mixture` with their errors, at two inputs, for a homogeneous normal chain.

    The earlier layers are literal. The last hidden layer's units are i.i.d. given those, so it is integrated out: in
    polar coordinates a unit is r · g(θ), and E exp(−a r²/2) = 1 / (1 + a).
    """
    phi, gain, width = ACTIVATIONS[network.activation], network.weight_variance, network.widths[-1]
    radii, angles = 0.3 * np.sinh(np.arange(0.125, 3.6, 0.25)), np.arange(0.5, 12) * np.pi / 12
    weights = np.repeat(np.hypot(0.3, radii) * radii * np.exp(-(radii**2) / 2), len(angles))
    t = np.multiply.outer(radii, np.c_[np.cos(angles), np.sin(angles)]).reshape(-1, 2) / np.sqrt(np.trace(kernel))
    weights *= 0.25 / len(angles)
    bias, gaussian = np.exp(-network.bias_variance * t.sum(axis=1) ** 2 / 2), np.exp(-np.sum(t @ kernel * t, 1) / 2)
    theta = np.arange(0.5, 48) * np.pi / 24 if network.depth > 1 else np.arange(0.5, 2000) * np.pi / 1000
    gaps = []
    for _ in range(batches):
        h = np.repeat(np.asarray(inputs, float).T[None], count // batches if network.depth > 1 else 1, axis=0)
        for each in network.widths:
            scales, axes = np.linalg.eigh(gain * h.mT @ h / h.shape[1] + network.bias_variance)
            root = (axes * np.sqrt(np.maximum(scales, 0))[:, None]).mT
            h = phi(rng.standard_normal((len(h), each, 2)) @ root)
        own, limit = 0, 0
        for part in np.array_split(phi(np.c_[np.cos(theta), np.sin(theta)] @ root), 1 + len(h) // 50):
            a = gain * (part @ t.T) ** 2
            own, limit = own + (np.mean(1 / (1 + a / width), axis=1) ** width).sum(0), limit + np.exp(-a.mean(1)).sum(0)
        gaps.append(np.array([own / len(h) * bias - gaussian, (own - limit) / len(h) * bias]) * np.sqrt(weights))
    products = np.einsum("ant,bnt->nab", gaps, gaps)

    def among(rows):
        chosen = products[:, rows][:, :, rows]
        return (chosen.sum(axis=(1, 2)) - np.einsum("naa->n", chosen)) / (len(rows) * (len(rows) - 1))

    every = np.arange(batches)
    values, errors = among(every), np.std([among(np.delete(every, i)) for i in every], axis=0) * np.sqrt(batches - 1)
    errors = np.hypot(errors, 2e-3 * values)  # the quadrature's
    return dict(zip(("mmd2_joint", "mmd2_joint_mixture"), zip(values, errors, strict=True), strict=True))

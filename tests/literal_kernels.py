"""The reference for kernels: a plain double integral, and inputs to try it at."""

import numpy as np
from scipy import stats

X = np.array([[1.0, 0, 0], [0.6, 0.8, 0], [-2, 0.5, 1], [-1, 0.01, 0], [1.3, 0.02, 0]])


def gaussian_product(function, cov):
    """E φ(u)φ(v), by nested Gauss-Legendre panels that are graded towards each kink."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    edges = np.r_[0, np.geomspace(1e-5, 0.5, 24), np.arange(0.75, 19, 0.5)]
    halves = np.diff(edges)[:, None] / 2
    g, w = (edges[:-1, None] + halves * (1 + nodes)).ravel(), (halves * weights).ravel()
    g, w = np.r_[-g, g], np.r_[w, w]
    mean, std = cov[0, 1] / cov[0, 0] ** 0.5 * g[:, None], max(cov[1, 1] - cov[0, 1] ** 2 / cov[0, 0], 1e-24) ** 0.5
    inner = np.clip(-mean / std, -9, 9) + g
    given_u = (function(mean + std * inner) * stats.norm.pdf(inner)) @ w
    return (function(cov[0, 0] ** 0.5 * g) * given_u * stats.norm.pdf(g)) @ w

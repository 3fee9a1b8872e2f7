"""E f(u)f(v) by nested Gauss-Legendre rules, cut at breaks that the test states. It shares no code with gmdist."""

import numpy as np

NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)
GAUSSIAN_CUTS = np.linspace(-12, 12, 17)
BENDS = np.array([1.0, 2, 4, 8, 16, 32])


def _rule(cuts):
    """Nodes and weights under the standard Gaussian, along the last axis."""
    every = np.concatenate([cuts.clip(-12, 12), np.broadcast_to(GAUSSIAN_CUTS, (*cuts.shape[:-1], 17))], axis=-1)
    every = np.unique(every) if every.ndim == 1 else np.sort(every)
    halves = np.diff(every)[..., None] / 2
    g = every[..., :-1, None] + halves * (1 + NODES)
    weights = halves * WEIGHTS * np.exp(-g * g / 2) / np.sqrt(2 * np.pi)
    return g.reshape(*cuts.shape[:-1], -1), weights.reshape(*cuts.shape[:-1], -1)


def mean_square(f, breaks, q):
    g, weights = _rule(np.r_[0, breaks, BENDS, -BENDS] / np.sqrt(q))
    return f(np.sqrt(q) * g) ** 2 @ weights


def mean_product(f, breaks, c, p, q):
    """Given u = √p g, v is Gaussian with mean c √q g and variance q (1 − c²)."""
    marks, blur = np.r_[0, breaks, BENDS, -BENDS], np.sqrt(q * (1 - c) * (1 + c))
    blurred_breaks = (np.r_[0, breaks][:, None] + blur * np.array([-9, -6, -4, -2, 2, 4, 6, 9])).ravel()
    g, weights = _rule(np.r_[marks / np.sqrt(p), np.r_[marks, blurred_breaks] / (c * np.sqrt(q))])
    means = c * np.sqrt(q) * g
    if not blur:
        return (f(np.sqrt(p) * g) * f(means)) @ weights
    inner, inner_weights = _rule((marks - means[:, None]) / blur)
    return (f(np.sqrt(p) * g) * (f(means[:, None] + blur * inner) * inner_weights).sum(axis=1)) @ weights


def correlation(f, breaks, c, p, q):
    sizes = np.sqrt(mean_square(f, breaks, p)) * np.sqrt(mean_square(f, breaks, q))
    return mean_product(f, breaks, c, p, q) / sizes if sizes else 0.0

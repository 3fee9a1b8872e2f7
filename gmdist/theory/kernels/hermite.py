"""E φ(u)φ(v) for any activation, by Mehler's formula: Σₖ aₖ(p) aₖ(q) cᵏ, with aₖ the Hermite coefficients of φ.

That is the dual activation of Daniely, Frostig and Singer, arXiv:1602.05897, with a variance for each argument.

Where the series has not converged, which takes a large variance and c near ±1, a double integral takes over.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline
from torch import Tensor

from gmdist.network import Activation
from gmdist.network.quadrature import unit_rule

MAX_TERMS = 512
#: The share of E φ² that a series may leave out.
_NEGLIGIBLE = 1e-10
#: An entry whose error could exceed this share is integrated instead.
TOLERANCE = 2e-8
#: The knots of the spline in log q, and its degree.
_LOG_VARIANCES = np.arange(-40, 40.01, 0.125)
_DEGREE = 7
#: Entries that are integrated at once. The CPU's must fit its cache, and a card's must be worth their launches.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_CARD = 16, 512
#: The double integral ends at this radius, in standard deviations.
_RADIUS = 8.5


def _half_line(smooth: bool) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre panels for ∫ f(g) N(g) dg over g > 0: graded towards zero, then a wavelength of the last term."""
    step = 0.25 if smooth else 0.02
    edges = np.r_[0, np.geomspace(1e-10, step, 32 if smooth else 200)[:-1], np.arange(step, 13, step)]
    nodes, weights = np.polynomial.legendre.leggauss(16)
    halves = np.diff(edges)[:, None] / 2
    g = (edges[:-1, None] + halves * (1 + nodes)).ravel()
    return g, (halves * weights).ravel() * np.exp(-g * g / 2) / math.sqrt(2 * math.pi)


def _logs(variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As they are, and held inside the table."""
    logs = np.log(np.maximum(variances, math.ulp(0)))
    return logs, logs.clip(_LOG_VARIANCES[0], _LOG_VARIANCES[-1])


def _hermite_polynomials(g: np.ndarray) -> np.ndarray:
    """Over (degree, point). They are orthonormal under the standard Gaussian."""
    basis = np.ones((MAX_TERMS, len(g)))
    basis[1] = g
    for k in range(2, MAX_TERMS):
        basis[k] = (g * basis[k - 1] - math.sqrt(k - 1) * basis[k - 2]) / math.sqrt(k)
    return basis


class HermiteTable:
    """The coefficients of φ(√q g), over √(E φ²), interpolated in log q."""

    def __init__(self, activation: Activation) -> None:
        g, weights = _half_line(activation.smooth)
        basis = _hermite_polynomials(g)
        z = torch.from_numpy(np.exp(_LOG_VARIANCES / 2)[:, None] * g)
        right, left = (activation.function(side).nan_to_num().clamp(-1e140, 1e140).numpy() for side in (z, -z))
        parts = [(right + left) / 2, (right - left) / 2]  # even and odd, which have the terms of that parity
        powers = np.stack([2 * part**2 @ weights for part in parts], axis=1)
        total = powers.sum(axis=1, keepdims=True)
        if not activation.smooth:  # a user's function may vanish near zero, and its logarithm is taken below
            total += 1e-14 * np.exp(_LOG_VARIANCES.clip(max=0))[:, None]
        coefficients = np.empty((len(z), MAX_TERMS))
        for parity, part in enumerate(parts):
            coefficients[:, parity::2] = 2 * (part * weights) @ basis[parity::2].T / np.sqrt(total)
        left_out = powers.sum(axis=1, keepdims=True) / total - np.cumsum(coefficients**2, axis=1)
        needed = (left_out > _NEGLIGIBLE).sum(axis=1)
        self._terms = np.minimum(needed // 2 * 2 + 2, MAX_TERMS)  # the next even number, since terms go in pairs
        self._series = make_interp_spline(_LOG_VARIANCES, np.hstack([powers / total, coefficients]), k=_DEGREE)
        self._log_power = make_interp_spline(_LOG_VARIANCES, np.log(total[:, 0]), k=_DEGREE)
        self._end_slopes = np.round(self._log_power(_LOG_VARIANCES[[0, -1]], 1))
        self._uploaded: dict[torch.device, Tensor] = {}
        self._at_zero = float(activation.function(torch.zeros(1, dtype=torch.float64))) ** 2
        if activation.almost_everywhere:
            self._at_zero = float(
                activation.function(torch.tensor([-1e-100, 1e-100], dtype=torch.float64)).square().mean()
            )

    def power(self, variances: np.ndarray) -> np.ndarray:
        """E φ², continued as a power law beyond the table."""
        logs, inside = _logs(variances)
        slope_below, slope_above = self._end_slopes
        value = np.exp(self._log_power(inside) + (logs - inside) * np.where(logs > inside, slope_above, slope_below))
        return np.where(variances > 0, value, self._at_zero)

    def terms(self, *variances: np.ndarray) -> int:
        """How many the series needs, anywhere in the range of these variances."""
        knots = np.searchsorted(_LOG_VARIANCES, _logs(np.concatenate(variances))[1])
        return int(self._terms[max(knots.min() - 1, 0) : knots.max() + 1].max())

    def coefficients(self, variances: np.ndarray, terms: int) -> np.ndarray:
        """Over (terms + 2, point). The last two hold all that is left of each parity, so that c = ±1 is exact."""
        series = self._series
        values = BSpline(series.t, series.c[:, : terms + 2], series.k)(_logs(variances)[1]).T
        shares, kept = values[:2], values[2:]
        left = [shares[parity] - (kept[parity::2] ** 2).sum(axis=0) for parity in (0, 1)]
        return np.vstack([kept, np.sqrt(np.maximum(left, 0))])

    def spline_basis(self, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each variance, along a new last axis: which of the spline's rows it mixes, and their weights."""
        basis = BSpline.design_matrix(_logs(variances.ravel())[1], self._series.t, _DEGREE)
        return basis.indices.reshape(*variances.shape, -1), basis.data.reshape(*variances.shape, -1)

    def spline_on(self, device: torch.device) -> Tensor:
        """The spline's rows. Each has the even and the odd part's share of E φ², and then the coefficients."""
        if device not in self._uploaded:
            self._uploaded[device] = torch.tensor(np.ascontiguousarray(self._series.c), device=device)
        return self._uploaded[device]


hermite_table = lru_cache(maxsize=32)(HermiteTable)


def integrate(activation: Activation, c: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """E φ(u)φ(v) for vectors of entries, in polar coordinates, with the kinks at the ends of the arcs."""
    nodes, weights = (torch.from_numpy(each).to(c.device) for each in unit_rule(0.1 if activation.smooth else 0.05))
    radius = _RADIUS * nodes
    radial = _RADIUS * weights * radius * (-radius * radius / 2).exp() / (2 * math.pi)
    results, at_once = [], _AT_ONCE_ON_CPU if c.is_cpu else _AT_ONCE_ON_CARD
    for angle, left, right in zip(*(each.split(at_once) for each in (c.acos(), p.sqrt(), q.sqrt())), strict=True):
        total = torch.zeros_like(angle)
        for arc, sign in ((angle, -1), (math.pi - angle, 1)):  # where u and v differ in sign, and where they agree
            u = (left[:, None] * (arc[:, None] * nodes).sin())[..., None] * radius
            v = (sign * right[:, None] * (arc[:, None] * nodes.flip(0)).sin())[..., None] * radius
            both = activation.function(u) * activation.function(v)
            both = 2 * both if activation.odd else both + activation.function(-u) * activation.function(-v)
            total += arc * (both @ radial @ weights)
        results.append(total)
    return torch.cat(results)

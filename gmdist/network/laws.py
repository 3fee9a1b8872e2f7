"""The laws of weights and biases. Each is symmetric with variance 1; a layer scales it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from gmdist.errors import GmdistError
from gmdist.network.names import parse_name, spell

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Law:
    name: str
    #: The fourth cumulant, which is the excess kurtosis.
    cumulant: float
    #: The value that is exceeded with probability p, for p ≤ ½.
    upper_quantile: Callable[[np.ndarray], np.ndarray]
    #: One value from a pair of independent uniforms on (0, 1), on any device.
    from_uniforms: Callable[[Tensor, Tensor], Tensor]
    #: E cos(tX), where it has a closed form.
    characteristic: Callable[[np.ndarray], np.ndarray] | None = None
    #: Moments exist below this order.
    tail_index: float = math.inf
    #: Whether weighted sums can cancel exactly.
    lattice: bool = False
    #: Whether W h depends on h only through its norm.
    rotation_invariant: bool = False
    independent: bool = True
    #: If it is Gaussian given a random variance: nodes and weights for that variance. Any other law must be bounded.
    gaussian_scales: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None

    @property
    def family(self) -> str:
        return self.name.partition("(")[0]


def _special() -> ModuleType:
    """SciPy is loaded only when a quantile is needed, so that checking a spec stays quick."""
    from scipy import special

    return special


#: `truncated_normal` is a normal cut at this many of its standard deviations, then rescaled.
CUT = 2.0
CUT_MASS = math.erf(CUT / math.sqrt(2))
# By parts, a standard normal cut at ±a has E X² = 1 − e and E X⁴ = 3 − (a² + 3) e, where e = 2a · density(a) / mass.
_CUT_EDGE = 2 * CUT * NormalDist().pdf(CUT) / CUT_MASS
CUT_STD = math.sqrt(1 - _CUT_EDGE)


def _gamma_rule(shape: float) -> tuple[np.ndarray, np.ndarray]:
    """For a gamma variable of mean 1: the trapezoid rule in its logarithm, which reaches far towards zero."""
    logs = np.arange(-500, 41) * min(0.2, 0.5 / math.sqrt(shape))
    weights = np.exp(shape * (logs - np.expm1(logs)))
    return np.exp(logs), weights / weights.sum()


def _student_t(dof: float) -> Law:
    unit = math.sqrt((dof - 2) / dof)

    def gaussian_scales() -> tuple[np.ndarray, np.ndarray]:
        precisions, weights = _gamma_rule(dof / 2)
        return unit**2 / precisions, weights

    return Law(
        spell("student_t", dof),
        cumulant=6 / (dof - 4) if dof > 4 else math.inf,
        upper_quantile=lambda p: -_special().stdtrit(dof, p) * unit,
        # Bailey, "Polar generation of random variates with the t-distribution", Math. Comp. 62 (1994).
        from_uniforms=lambda u, v: ((u.log() * (-2 / dof)).expm1() * dof).sqrt() * (math.pi * v).cos() * unit,
        tail_index=dof,
        gaussian_scales=gaussian_scales,
    )


def _gaussian(name: str, *, independent: bool) -> Law:
    return Law(
        name,
        cumulant=0.0,
        upper_quantile=lambda p: -_special().ndtri(p),
        # Box and Muller, "A note on the generation of random normal deviates", Ann. Math. Statist. 29 (1958).
        from_uniforms=lambda u, v: (-2 * u.log()).sqrt() * (math.pi * v).cos(),
        characteristic=lambda t: np.exp(-t * t / 2),
        rotation_invariant=True,
        independent=independent,
    )


_PLAIN = {
    record.name: record
    for record in (
        _gaussian("normal", independent=True),
        Law(
            "uniform",
            cumulant=-1.2,
            upper_quantile=lambda p: math.sqrt(3) * (1 - 2 * p),
            from_uniforms=lambda u, v: math.sqrt(3) * (2 * u - 1),
            characteristic=lambda t: np.sinc(t * (math.sqrt(3) / math.pi)),
        ),
        Law(
            "rademacher",
            cumulant=-2.0,
            upper_quantile=np.ones_like,
            from_uniforms=lambda u, v: 2 * u.round() - 1,
            characteristic=np.cos,
            lattice=True,
        ),
        Law(
            "laplace",
            cumulant=3.0,
            upper_quantile=lambda p: -np.log(2 * p) / math.sqrt(2),
            from_uniforms=lambda u, v: (u / v).log() / math.sqrt(2),
            characteristic=lambda t: 2 / (2 + t * t),
            gaussian_scales=lambda: _gamma_rule(1),
        ),
        Law(
            "truncated_normal",
            cumulant=(3 - (CUT**2 + 3) * _CUT_EDGE) / CUT_STD**4 - 3,
            upper_quantile=lambda p: _special().erfinv(CUT_MASS * (1 - 2 * p)) * (math.sqrt(2) / CUT_STD),
            from_uniforms=lambda u, v: (CUT_MASS * (2 * u - 1)).erfinv() * (math.sqrt(2) / CUT_STD),
        ),
        # The entries of a large orthogonal matrix tend to the normal law.
        _gaussian("orthogonal", independent=False),
    )
}
NAMES = (*_PLAIN, "student_t(5)")


@cache
def law(text: str, field: str = "weights") -> Law:
    name, dof = parse_name(field, text, NAMES)
    if dof is None:
        return _PLAIN[name]
    if dof <= 2:
        raise GmdistError(f"{field}: {text} has infinite variance; use more than 2 degrees of freedom")
    return _student_t(dof)

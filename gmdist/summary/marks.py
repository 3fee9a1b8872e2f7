"""What stands beside each estimate: its error, theory's value, and whether it can be believed."""

import math

import numpy as np

from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.moments import MIN_EFFECTIVE_SAMPLES
from gmdist.summary.variables import RESOLVED_AT
from gmdist.theory.four_point import first_order_kurtosis, has_first_order_kurtosis
from gmdist.theory.moments import exact_moments, has_exact_moments

# Near the Gaussian, MMD² is this multiple of the squared excess kurtosis: E[t⁸ exp(−t²)] / 24².
_MMD2_PER_KURTOSIS2 = 105 / 3**4.5 / 576
# There the estimate from outputs has variance 4 λ MMD² / n, with λ the null law's largest even eigenvalue.
_EVEN_EIGENVALUE = 0.0448
_NEAR_GAUSSIAN = 0.5
_TAILS = ("excess_kurtosis", "layer_excess_kurtosis", "mixing_cv2")


def marked(
    ensemble: Ensemble | None, n: int, estimates: dict[str, np.ndarray], extras: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`estimates` holds (value, se, reliable) along each array's last axis."""
    values: dict[str, np.ndarray] = {}
    exact = exact_moments(ensemble.network, ensemble.inputs) if ensemble and has_exact_moments(ensemble.network) else {}
    theory = dict(exact)
    values |= {f"{name}_exact": value for name, value in theory.items() if name in estimates}
    if ensemble and has_first_order_kurtosis(ensemble.network):
        theory["excess_kurtosis"] = values["excess_kurtosis_first_order"] = first_order_kurtosis(
            ensemble.network, ensemble.inputs
        )
    tails = {
        name: np.fmax(np.minimum(exact.get(name, estimates[name][..., 0]), 1e30), 0)
        for name in _TAILS
        if name in estimates
    }
    for name, estimate in estimates.items():
        value, se, reliable = estimate[..., 0], estimate[..., 1], estimate[..., 2]
        reliable = (reliable > 0) & np.isfinite(se) & (n >= MIN_EFFECTIVE_SAMPLES * _dilution(name, tails))
        floor = extras.get(f"{name}_floor")
        size = value if name.startswith("mmd2") else np.abs(value)  # a negative squared distance is noise
        resolved = size > RESOLVED_AT * se if floor is None else value > floor
        values |= {
            name: value,
            f"{name}_se": se,
            f"{name}_resolved": resolved,
            f"{name}_reliable": reliable,
        }
        with np.errstate(all="ignore"):
            if name in theory:
                needed = np.where(theory[name] == 0, np.inf, n * (RESOLVED_AT * se / theory[name]) ** 2)
                if name.endswith("_fraction"):
                    needed = RESOLVED_AT**2 / theory[name]
            elif name == "mmd2" and "excess_kurtosis" in theory and ensemble and ensemble.network.weights != "normal":
                kurtosis = np.where(
                    np.abs(theory["excess_kurtosis"]) < _NEAR_GAUSSIAN, theory["excess_kurtosis"], math.nan
                )
                needed = 4 * RESOLVED_AT**2 * _EVEN_EIGENVALUE / (_MMD2_PER_KURTOSIS2 * kurtosis**2)
            else:
                continue
        # Theory that promises fewer networks than have already failed tells nothing.
        values[f"{name}_samples_needed"] = np.where(~resolved & (needed > n), np.ceil(needed), np.nan)
    return values


def _dilution(name: str, tails: dict[str, np.ndarray]) -> np.ndarray | float:
    """How many draws are worth one, for this statistic.

    A sample that has missed the tail looks well behaved, and is the very one whose error bar is wrong. So the
    tail is judged from a lower moment, exact if possible, as if the scale of the draws were log-normal.
    """
    if name in ("cov_y2", "cov_z2", "mixing_cv2"):
        return (1 + tails["mixing_cv2"]) ** 4
    if name == "mmd2_limit":
        return 1 + tails["mixing_cv2"]
    if name.endswith("_fraction"):
        return 0.0
    kurtosis = tails["layer_excess_kurtosis" if name.startswith("layer_") else "excess_kurtosis"] + 3
    return 105 / 9 * (kurtosis / 3) ** 4 if name.endswith("kurtosis") else kurtosis

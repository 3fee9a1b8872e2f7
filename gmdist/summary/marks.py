"""What stands beside each estimate: its error, theory's value, and whether it can be believed."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gmdist.network import Chain
from gmdist.sampling.ensemble import Ensemble
from gmdist.stats.moments import MIN_EFFECTIVE_SAMPLES
from gmdist.summary.variables import RESOLVED_AT
from gmdist.theory.four_point import first_order_kurtosis, has_first_order_kurtosis
from gmdist.theory.moments import exact_moments, has_exact_moments
from gmdist.theory.tails import RELATIVE_SPREAD_FLOOR, Verdicts, verdicts

# Near the Gaussian, MMD² is this multiple of the squared excess kurtosis: E[t⁸ exp(−t²)] / 24².
_MMD2_PER_KURTOSIS2 = 105 / 3**4.5 / 576
# There the estimate from outputs has variance 4 λ MMD² / n, with λ the null law's largest even eigenvalue.
_EVEN_EIGENVALUE = 0.0448
_NEAR_GAUSSIAN = 0.5
#: Near a Gaussian, an MMD² is the square of a sample variance, whose error bar needs this many draws at best.
_LEAST_FOR_A_DISTANCE = 100
#: Estimates that are in units of the sample's standard deviation, or that use it.
_NEED_THE_VARIANCE = ("variance", "mmd2", "mmd2_paper", "mmd2_mixture", "kolmogorov", "wasserstein")


def marked(
    ensemble: Ensemble | None, n: int, estimates: dict[str, np.ndarray], extras: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`estimates` holds (value, se, reliable) along each array's last axis."""
    values: dict[str, np.ndarray] = {}
    chain = ensemble.network.chain.finite() if ensemble and ensemble.network.chain else None
    theory = exact_moments(chain, ensemble.inputs) if ensemble and chain and has_exact_moments(chain) else {}
    values |= {f"{name}_exact": value for name, value in theory.items() if name in estimates}
    if ensemble and chain and has_first_order_kurtosis(chain):
        theory["excess_kurtosis"] = values["excess_kurtosis_first_order"] = first_order_kurtosis(chain, ensemble.inputs)
    trusted = _by_theory(ensemble, chain, n, estimates) if ensemble and chain else _by_the_sample(n, estimates)
    for name, estimate in estimates.items():
        value, se, reliable = estimate[..., 0], estimate[..., 1], estimate[..., 2]
        reliable = (reliable > 0) & np.isfinite(se) & trusted.get(name, True)
        if ensemble and ensemble.architecture.can_tie:
            reliable &= se > 0  # ties can silence every network of a sample, and theory's chain knows none
        floor = extras.get(f"{name}_floor")
        size = value if name.startswith("mmd2") else np.abs(value)  # a negative squared distance is noise
        # A sample with light tails gives the kurtosis a small error too, so Gaussian samples' is the least that counts.
        noise = np.maximum(se, math.sqrt(24 / n)) if name.endswith("kurtosis") else se
        resolved = size > RESOLVED_AT * noise if floor is None else value > floor
        values |= {
            name: value,
            f"{name}_se": se,
            f"{name}_resolved": resolved,
            f"{name}_reliable": reliable,
        }
        with np.errstate(all="ignore"):
            if name in theory:
                needed = np.where(theory[name] == 0, np.inf, n * (RESOLVED_AT * noise / theory[name]) ** 2)
                if name.endswith("_fraction"):
                    needed = (RESOLVED_AT**2 + 2) / theory[name]
            elif name == "mmd2" and "excess_kurtosis" in theory and chain and chain.weights != "normal":
                kurtosis = np.where(
                    np.abs(theory["excess_kurtosis"]) < _NEAR_GAUSSIAN, theory["excess_kurtosis"], math.nan
                )
                needed = 4 * RESOLVED_AT**2 * _EVEN_EIGENVALUE / (_MMD2_PER_KURTOSIS2 * kurtosis**2)
            else:
                continue
        # Theory that promises fewer networks than have already failed tells nothing.
        values[f"{name}_samples_needed"] = np.where(~resolved & (needed > n), np.ceil(needed), np.nan)
    return values


def _by_theory(ensemble: Ensemble, chain: Chain, n: int, estimates: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each estimate that a tail can spoil, over inputs: whether `n` draws see enough of it."""
    rows = ensemble.inputs.rows
    each = [
        _trusted(chain, n, verdicts(chain, row, n, by_layer=ensemble.by_layer))
        for row in ([None] if rows is None else rows)
    ]
    trusted = {name: np.array([one[name] for one in each]) for name in each[0]}
    if chain.can_tie and chain.depth > 1:
        # The chain knows no ties, so it cannot vouch for a spread that the sample has not seen.
        for name in ("cov_y2", "mixing_cv2", "mmd2_limit"):
            trusted[name] &= (np.abs(estimates["mixing_cv2"][..., 0]) > RELATIVE_SPREAD_FLOOR) | (chain.depth == 2)
    return trusted


def _trusted(chain: Chain, n: int, found: Verdicts) -> dict[str, Any]:
    # The covariances of squares come from V; with orthogonal weights, from U.
    squares = found.mixing if chain.weight_law.independent else found.readout
    trusted: dict[str, Any] = dict.fromkeys(_NEED_THE_VARIANCE, found.output.mean) | {
        "excess_kurtosis": found.output.spread,
        "cov_y2": squares.spread,
        "mixing_cv2": squares.spread,
        "cov_z2": found.preactivation.spread,
        "mmd2_limit": found.mixing.mean,
        "layer_variance": [layer.mean for layer in found.layers],
        "layer_excess_kurtosis": [layer.spread for layer in found.layers],
    }
    if chain.weights == "normal":  # these then average over U, and use no output
        trusted["mmd2"] = trusted["mmd2_mixture"] = found.readout.mean
    trusted["mmd2_mixture"] &= found.mixing.mean
    if n < _LEAST_FOR_A_DISTANCE:
        trusted |= dict.fromkeys(("mmd2", "mmd2_mixture"), False)
        trusted["mmd2_limit"] &= chain.depth == 1
    return trusted


def _by_the_sample(n: int, estimates: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With no theory, the tail is judged from the kurtosis κ, as if the scale of the draws were log-normal.

    Then E y⁴ / (E y²)² is κ, and E y⁸ / (E y⁴)² is a Gaussian's 105/9 times (κ/3)⁴. So many draws are worth one.
    Outputs that are all the same have no κ, and may have missed everything.
    """
    kurtosis = np.clip(estimates["excess_kurtosis"][..., 0], 0, 1e30) + 3
    trusted = dict.fromkeys(_NEED_THE_VARIANCE, n >= MIN_EFFECTIVE_SAMPLES * kurtosis)
    return trusted | {"excess_kurtosis": n >= MIN_EFFECTIVE_SAMPLES * 105 / 9 * (kurtosis / 3) ** 4}


def covariance_marks(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A product's tail is no heavier than those of its two squares."""
    value, se, variances = values["covariance"], values["covariance_se"], values["variance_reliable"]
    return {
        "covariance_resolved": np.abs(value) > RESOLVED_AT * se,
        "covariance_reliable": np.outer(variances, variances) & np.isfinite(se),
    }

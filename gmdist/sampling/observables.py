"""What is kept of each network. The sampler, the store and the statistics all read these records."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gmdist.network import Architecture
from gmdist.sampling.ensemble import Ensemble
from gmdist.theory.mixing import has_exact_mixing

#: Σp², Σp³ and Σp⁴, where p = h² / Σh² is a unit's share of the last hidden layer.
SHARE_SUMS = ("readout_share2", "readout_share3", "readout_share4")
#: Draws may lack these, and then have the statistics that outputs alone give.
ADDED_LATER = frozenset(["readout_variance", *SHARE_SUMS])
#: In a narrower layer a few units decide the output, and the outputs serve as well as any sums of it.
_LEAST_SUMMED_WIDTH = 8


class Observable(NamedTuple):
    name: str
    #: Those after `sample`. A network with one output has no `unit`.
    dims: tuple[str, ...]
    description: str
    is_kept: Callable[[Ensemble], bool]
    #: If every layer is multiplied by c, it is multiplied by c to this power.
    degree: int = 2


def _estimates_mixing(architecture: Architecture) -> bool:
    return architecture.ending is not None and not has_exact_mixing(architecture.ending)


def _has_dependent_units(architecture: Architecture) -> bool:
    return architecture.ending is not None and architecture.ending.has_dependent_units


def _sums_the_last_layer(ensemble: Ensemble, name: str) -> bool:
    readout = ensemble.architecture.readout
    return readout is not None and _LEAST_SUMMED_WIDTH <= readout.fan_in < math.inf and name not in ensemble.left_out


def keeps_readout_variance(ensemble: Ensemble) -> bool:
    architecture = ensemble.architecture
    is_needed = architecture.has_gaussian_readout or _has_dependent_units(architecture)
    return is_needed or _sums_the_last_layer(ensemble, "readout_variance")


def keeps_share_sums(ensemble: Ensemble) -> bool:
    """Whether Σh² leaves something open: the output's law given that layer, or how far U strays from V."""
    architecture = ensemble.architecture
    if (readout := architecture.readout) is None or not _sums_the_last_layer(ensemble, SHARE_SUMS[0]):
        return False
    return not readout.laws.weight_law.rotation_invariant or _estimates_mixing(architecture)


OBSERVABLES = {
    each.name: each
    for each in (
        Observable("output", ("input", "unit"), "output of the network", lambda _: True, degree=1),
        Observable(
            "mixing_variance",
            ("input",),
            "V: variance of the output, less its bias, if the last hidden layer were infinitely wide",
            lambda ensemble: ensemble.architecture.ending is not None,
        ),
        Observable(
            "mixing_variance_se",
            ("input",),
            "standard error of V, where it is estimated",
            lambda ensemble: _estimates_mixing(ensemble.architecture),
        ),
        Observable(
            "preactivation_variance",
            ("input",),
            "q: variance of a last-hidden-layer pre-activation, given the layers before it",
            lambda ensemble: ensemble.architecture.ending is not None,
        ),
        Observable(
            "readout_variance",
            ("input",),
            "U: variance of the output, less its bias, given the last hidden layer",
            keeps_readout_variance,
        ),
        *(
            Observable(name, ("input",), f"Σ (h² / Σh²){power} over the last hidden layer", keeps_share_sums, degree=0)
            for name, power in zip(SHARE_SUMS, "²³⁴", strict=True)
        ),
        Observable(
            "readout_pair",
            ("input",),
            "mean of Y₁² Y₂² given the last hidden layer, over U²",
            lambda ensemble: _has_dependent_units(ensemble.architecture),
            degree=0,
        ),
        Observable(
            "preactivation",
            ("input", "layer"),
            "pre-activation of one unit of each hidden layer",
            lambda ensemble: ensemble.by_layer,
            degree=1,
        ),
        Observable(
            "kernel",
            ("input", "input2"),
            "covariance of an output, given the last hidden layer",
            lambda ensemble: "kernel" in ensemble.keep,
        ),
        Observable(
            "preactivation_kernel",
            ("input", "input2"),
            "covariance of a last-hidden-layer pre-activation, given the layers before it",
            lambda ensemble: "kernel" in ensemble.keep and ensemble.architecture.ending is not None,
        ),
        Observable(
            "layer_kernel",
            ("input", "input2", "layer"),
            "covariance of a pre-activation of each hidden layer, given the layers before it",
            lambda ensemble: "kernel" in ensemble.keep and ensemble.by_layer,
        ),
        Observable(
            "ntk",
            ("input", "input2"),
            "empirical neural tangent kernel, in the ntk parameterization",
            lambda ensemble: "ntk" in ensemble.keep,
        ),
        Observable(
            "jacobian_norm",
            ("input",),
            "squared norm of an output's gradient in the input",
            lambda ensemble: "jacobian_norm" in ensemble.keep,
            degree=0,
        ),
    )
}


def kept_sizes(ensemble: Ensemble) -> dict[str, dict[str, int]]:
    """For each observable that these draws keep, the length of each of its dimensions after `sample`."""
    architecture = ensemble.architecture
    sizes = {"input": ensemble.inputs.count, "input2": ensemble.inputs.count, "layer": len(architecture.hidden)}
    if architecture.outputs > 1:
        sizes["unit"] = architecture.outputs
    kept = (each for each in OBSERVABLES.values() if each.is_kept(ensemble))
    return {each.name: {dim: sizes[dim] for dim in each.dims if dim in sizes} for each in kept}


def copy_input(variables: dict[str, np.ndarray], twin: int, partner: int, factor: float = 1.0) -> None:
    """Give an input the values that it has if every layer is its partner's times `factor`. It works in place."""
    for name, values in variables.items():
        observable = OBSERVABLES[name]
        # A matrix between the inputs takes half of its degree from each of them.
        views = [values, values.swapaxes(1, 2)] if "input2" in observable.dims else [values]
        for view in views:
            copied = view[:, partner]
            for _ in range(observable.degree // len(views)):  # the factor's square could overflow
                copied = copied * factor
            view[:, twin] = np.where(np.isnan(view[:, twin]), np.nan, copied)  # a spoilt output stays marked

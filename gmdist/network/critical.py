"""The edge of chaos: where σw² E φ′(z)² = 1 at the fixed point of the variance.

See Schoenholz et al., "Deep information propagation", arXiv:1611.01232, where that product is χ₁.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.optimize import brentq

from gmdist.errors import GmdistError
from gmdist.network.activations import Activation
from gmdist.network.laws import Law
from gmdist.network.quadrature import unit_mean

#: A smaller relative growth is rounding. Where φ is linear near zero, as hardtanh is, small variances have none at all.
_ROUNDING = 1e-13


@cache
def critical_weight_variance(activation: Activation, bias: Law, bias_variance: float) -> float:
    def square(z: torch.Tensor) -> torch.Tensor:
        return activation.function(z) ** 2

    @torch.inference_mode(False)
    @torch.enable_grad()
    def slope_square(z: torch.Tensor) -> torch.Tensor:
        z = z.clone().requires_grad_()
        values = activation.function(z)
        if not values.requires_grad:  # as when a step is written as a comparison
            raise GmdistError(f"init: {activation.name} has no derivative, so no edge of chaos; give weight_variance")
        return torch.autograd.grad(values.sum(), z)[0] ** 2

    def mean(function: Callable[[torch.Tensor], torch.Tensor], *variances: float) -> np.ndarray:
        return unit_mean(function, np.array(variances), bias, bias_variance, activation)

    def excess(*variances: float) -> np.ndarray:
        """The relative growth in a layer of the weights' share of the variance, when σw² E φ′² = 1."""
        return mean(square, *variances) / mean(slope_square, *variances) / variances - (1 + _ROUNDING)

    if activation.homogeneous and not bias_variance:
        return 1 / activation.side_moment(2)
    if activation.sides is None:
        variances = np.geomspace(1e-6, 400, 50)
        grows = excess(*variances) > 0
        crossings = np.flatnonzero(grows[:-1] != grows[1:])
        fixed_points = [brentq(lambda v: excess(v)[0], *variances[i : i + 2], xtol=1e-15) for i in crossings]
        zero_is_stable = bias_variance == 0 and not grows[0]
        if zero_is_stable:
            fixed_points.insert(0, 0.0)
        for fixed in fixed_points:
            weight_variance = float(1 / mean(slope_square, fixed + 1e-30)[0])
            just_above = 1.001 * fixed + 1e-4
            is_stable = weight_variance * mean(square, just_above)[0] < just_above * (1 + _ROUNDING)
            if is_stable:
                # Rounded, since the value keys the random streams and must not vary with the processor.
                return float(f"{weight_variance:.8g}")
    raise GmdistError(
        f"init: {activation.name} has no stable edge of chaos at bias_variance {bias_variance:g}; "
        "change bias_variance, or give weight_variance yourself"
    )

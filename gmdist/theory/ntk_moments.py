"""The mean and the variance of the NTK at one input, exactly, at any width.

This is for the chains of `moments.py`. Their laws are symmetric, so each unit's slope can be taken as an independent
gate g on a linear network (arXiv:1909.05989). With q a pre-activation's conditional variance, the NTK between the
units of a layer is Θ = q I + W M Wᵀ, where M is the last layer's g Θ g. A few moments of M and h close under a layer.
"""

from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np

from gmdist.network import Affine, Chain
from gmdist.network.inputs import Inputs
from gmdist.theory.moments import ROOMY, input_moments

_ZERO = Decimal(0)


class _Unit(NamedTuple):
    """For two of Θ and z zᵀ, called X and Y, and two units i ≠ j: E X_ii Y_jj, E X_ij Y_ij and E X_ii Y_ii."""

    apart: Decimal
    crossed: Decimal
    same: Decimal


class _Layer(NamedTuple):
    """For two of M and h hᵀ: E tr X tr Y, E tr XY and E Σ X_ii Y_ii."""

    traces: Decimal
    product: Decimal
    diagonal: Decimal


def exact_ntk_moments(chain: Chain, inputs: Inputs) -> dict[str, np.ndarray]:
    """`ntk_mean` and `ntk_fluctuation`, over inputs. Nothing, if exact ties can set a slope."""
    if chain.can_tie:
        return {}
    with localcontext(ROOMY):
        each = [_at_one_input(chain, row) for row in ([None] if inputs.rows is None else inputs.rows)]
    return dict(zip(("ntk_mean", "ntk_fluctuation"), np.array(each, dtype=float).T, strict=True))


def _at_one_input(chain: Chain, row: np.ndarray | None) -> tuple[Decimal, Decimal]:
    second, fourth = (Decimal(chain.nonlinearity.side_moment(order)) for order in (2, 4))
    norm, norm_variance, fourth_powers = input_moments(row)
    trace, hh = _ZERO, _Layer(norm**2 + norm_variance, norm**2 + norm_variance, fourth_powers)
    mm = mh = _Layer(_ZERO, _ZERO, _ZERO)

    def gated(unit: _Unit, width: int) -> _Layer:
        same, pairs = width * fourth * unit.same, width * (width - 1) * second**2
        return _Layer(same + pairs * unit.apart, same + pairs * unit.crossed, same)

    for layer in chain.affines(1 if row is None else len(row)):
        w, b = Decimal(layer.weight_variance), Decimal(layer.bias_variance)
        # Given the layer before, Θ_ii has the mean θ = q + w tr M.
        q = w * norm + b
        theta = q + w * trace
        q_q = w * w * hh.traces + 2 * w * b * norm + b * b
        q_trace = w * mh.traces + b * trace
        theta_q, theta_theta = q_q + w * q_trace, q_q + 2 * w * q_trace + w * w * mm.traces
        of_theta, of_both = _through(layer, theta_theta, mm), _through(layer, theta_q, mh)
        of_z = _Unit(q_q, q_q, 3 * q_q + _excess(layer, hh) + Decimal(chain.bias_law.cumulant) * b * b)
        norm, trace = layer.width * second * q, layer.width * second * theta
        mm, mh, hh = (gated(each, layer.width) for each in (of_theta, of_both, of_z))
    square = (of_theta.same + (chain.outputs - 1) * of_theta.apart) / chain.outputs  # of the mean over the outputs
    return theta, max(square / theta**2 - 1, _ZERO).sqrt() if theta else Decimal("NaN")


def _through(layer: Affine, apart: Decimal, before: _Layer) -> _Unit:
    crossed = Decimal(layer.weight_variance) ** 2 * before.product
    return _Unit(apart, crossed, apart + 2 * crossed + _excess(layer, before))


def _excess(layer: Affine, before: _Layer) -> Decimal:
    """What the weights' fourth cumulant adds. It may be infinite, and multiply nothing."""
    if not before.diagonal:
        return _ZERO
    return Decimal(layer.laws.weight_law.cumulant) * Decimal(layer.weight_variance) ** 2 * before.diagonal

"""Moments that are known at every width, and the orders up to which moments exist."""

from decimal import Context, Decimal, localcontext

import numpy as np

from gmdist.network import Chain
from gmdist.network.inputs import Inputs

# Wide networks cancel many digits, and deep ones leave float64's range on the way.
ROOMY = Context(prec=60, Emin=-(10**9), Emax=10**9, traps=[])


def has_exact_moments(chain: Chain) -> bool:
    return chain.nonlinearity.homogeneous and chain.weight_law.independent


def exact_moments(chain: Chain, inputs: Inputs) -> dict[str, np.ndarray]:
    """Each known statistic, over inputs. Names that start with `layer_` are over (input, layer)."""
    rows = [None] if inputs.rows is None else list(inputs.rows)
    with localcontext(ROOMY):
        each = [_at_one_input(chain, row) for row in rows]
    return {name: np.array([values[name] for values in each], dtype=float) for name in each[0]}


def input_moments(row: np.ndarray | None) -> tuple[Decimal, Decimal, Decimal]:
    """E Σx², Var Σx² and E Σx⁴. None stands for one normal number."""
    if row is None:
        return Decimal(1), Decimal(2), Decimal(3)
    peak = float(np.abs(row).max()) or 1.0
    squares, fourth_powers = (Decimal(float(np.sum((row / peak) ** k))) * Decimal(peak) ** k for k in (2, 4))
    return squares, Decimal(0), fourth_powers


def _at_one_input(chain: Chain, row: np.ndarray | None) -> dict[str, object]:
    """With A = Σh² and B = Σh⁴, the three numbers E A, Var A and E B close under a layer."""
    activation = chain.nonlinearity
    second, fourth = (Decimal(activation.side_moment(order)) for order in (2, 4))
    mean_a, var_a, mean_b = input_moments(row)
    layers = chain.affines(1 if row is None else len(row))
    variances, kurtoses, spreads, zeros = [], [], [], []
    zero = Decimal(mean_a == 0)
    for layer in layers:
        w, b = Decimal(layer.weight_variance), Decimal(layer.bias_variance)
        mean_q, var_q = w * mean_a + b, w * w * var_a
        cumulant = Decimal(chain.bias_law.cumulant) * b * b
        if mean_b:
            cumulant += Decimal(chain.weight_law.cumulant) * w * w * mean_b
        zero = Decimal(0) if b else zero
        variances.append(mean_q)
        kurtoses.append((3 * var_q + cumulant) / mean_q**2)
        spreads.append(var_q)
        zeros.append(zero)
        square_q = mean_q**2 + var_q
        mean_a = layer.width * second * mean_q
        mean_b = layer.width * fourth * (3 * square_q + cumulant)
        var_a = mean_b - layer.width * second**2 * square_q + (layer.width * second) ** 2 * var_q
        if activation.one_sided:
            zero += (1 - zero) / Decimal(2) ** min(layer.width, 10_000)
    if chain.can_tie:
        zeros = [Decimal("NaN")] * len(zeros)
    fluctuations = [abs(spread).sqrt() / mean for spread, mean in zip(spreads, variances, strict=True)]
    return {
        "kernel_fluctuation": fluctuations[-1],
        "layer_kernel_fluctuation": fluctuations[:-1],
        "variance": variances[-1],
        "excess_kurtosis": kurtoses[-1],
        "zero_fraction": zeros[-1],
        "cov_z2": spreads[-2],
        "cov_y2": (Decimal(chain.weight_variance) * second) ** 2 * spreads[-2],
        "mixing_cv2": spreads[-2] / variances[-2] ** 2,
        "layer_variance": variances[:-1],
        "layer_excess_kurtosis": kurtoses[:-1],
        "layer_dead_fraction": [(1 + p) / 2 if activation.one_sided else p for p in zeros[:-1]],
    }

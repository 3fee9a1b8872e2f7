"""Whether error bars and marks mean what they say, on networks of layers chosen at random."""

import numpy as np

from benchmarks.calibration import Case, comparisons, show_coverage, table_of
from benchmarks.layered_truth import Layered, layered_truth, work
from gmdist import Network
from tests.literal import ACTIVATIONS, LAWS

#: The pilot was tried out on the cases before these.
_CASES = range(2000, 2130)
#: For the truth of one network.
_WORK, _FEWEST_TRUE_NETWORKS, _MOST_TRUE_NETWORKS = 8e7, 4000, 120_000
#: gmdist's samples are this many times smaller than the truth's.
_SMALLER = (6, 25, 120)
#: Those that collapse come up more often. Squares would overflow in a deep network.
_ACTIVATIONS = [*(name for name in ACTIVATIONS if name != "square"), "silu", "gelu", "silu", "gelu", "relu"]


def _layer(name, **fields):
    return {"layer": name, **fields}


def _log_uniform(rng, low, high):
    return int(low * ((high + 1) / low) ** rng.random())


def _variance(rng):
    return round(float(np.exp(rng.normal(0.6, 0.35))), 2)


def _dense(rng, activation):
    """Each layer has its own width and variance, and some have their own law or a layer norm."""
    width, tables = _log_uniform(rng, 2, 200), []
    for _ in range(_log_uniform(rng, 2, 50)):
        law = {"weights": str(rng.choice(LAWS))} if rng.random() < 0.1 else {}
        own_width = int(np.ceil(width * np.exp(rng.normal(0, 0.4)))) + 1
        tables.append(_layer("dense", width=own_width, weight_variance=_variance(rng), **law))
        tables += [_layer("layer_norm")] * (own_width > 4 and rng.random() < 0.05) + [activation]
    return tables


def _block(rng, activation, affine, most):
    repeat = _log_uniform(rng, 2, most)
    branch = [_layer("layer_norm")] * (affine["width"] > 3 and rng.random() < 0.3) + [activation, affine]
    scales = [(1, 1), (1, repeat**-0.5), (1, 0.4), (0.7, 0.7), (0.5, 0.8)]
    skip_scale, branch_scale = scales[rng.integers(len(scales))]
    return _layer("residual", branch=branch, repeat=repeat, skip_scale=skip_scale, branch_scale=branch_scale)


def _residual(rng, activation):
    dense = _layer("dense", width=_log_uniform(rng, 3, 200))
    return [dense, _block(rng, activation, dense, 60)] + [activation] * (rng.random() < 0.5)


def _conv(rng):
    padding = str(rng.choice(["same", "circular"]))
    return _layer("conv", width=_log_uniform(rng, 2, 16), size=int(rng.integers(2, 4)), padding=padding)


def _flat(rng):
    pool = [_layer("avg_pool", size=2)] * (rng.random() < 0.3)
    return [*pool, _layer(str(rng.choice(["global_avg_pool", "flatten"])))]


def _convolutional(rng, activation):
    conv = _conv(rng)
    if rng.random() < 0.5:
        return [conv, activation] * _log_uniform(rng, 1, 24) + _flat(rng)
    return [conv, _block(rng, activation, conv, 20), activation, *_flat(rng)]


def _attention(rng, activation):
    width, heads = 2 * _log_uniform(rng, 2, 8), int(rng.integers(1, 3))
    attention = _layer("attention", width=width, heads=heads, scaling=str(rng.choice(["1/sqrt(d)", "1/d"])))
    dense = _layer("dense", width=width)
    if rng.random() < 0.5:
        return [dense, *[attention, activation] * _log_uniform(rng, 1, 5), *_flat(rng)]
    blocks = [_layer("residual", branch=each) for each in ([_layer("layer_norm"), attention], [activation, dense])]
    return [dense, *blocks * _log_uniform(rng, 1, 5), *_flat(rng)]


_FAMILIES = (_dense, _residual, _convolutional, _attention, _convolutional, _residual)


def random_layered(number):
    """Every family and activation takes its turn; the rest is random. With the size of its truth."""
    rng = np.random.default_rng([3, number])
    family, activation = _FAMILIES[number % len(_FAMILIES)], _layer(_ACTIVATIONS[number % len(_ACTIVATIONS)])
    laws = {
        "weights": str(rng.choice(LAWS)) if rng.random() < 0.4 else "normal",
        "weight_variance": _variance(rng),
        "bias_variance": round(float(10 ** rng.uniform(-2, 0)), 3) * (rng.random() < 0.35),
    }
    positions = () if family in (_dense, _residual) else [(4,), (8,), (3, 3), (4, 4)][rng.integers(4)]
    shape = (1 + (rng.random() < 0.25), rng.choice([2, 3, 5]), *positions)
    inputs = rng.normal(0, np.exp(rng.normal(0, 0.7)), shape).round(3).tolist()
    while True:
        tables = family(rng, activation)
        if family is _dense or rng.random() < 0.5:
            tables += [_layer("dense", width=_log_uniform(rng, 2, 64)), activation]
        case = Layered([*tables, _layer("dense", width=1)], laws, inputs)
        if (count := _WORK / work(case)) > _FEWEST_TRUE_NETWORKS:
            return case, int(min(count, _MOST_TRUE_NETWORKS))


def layered_comparisons(number):
    layered, count = random_layered(number)
    true = layered_truth(layered, count, np.random.default_rng([4, number]))
    case = Case(Network(layers=layered.tables, **layered.laws), layered.inputs, count)
    return comparisons(case, true, number, _SMALLER)


def layered_error_bars():
    table = table_of([each for number in _CASES for each in layered_comparisons(number)])
    print(f"\n{len(_CASES)} networks of layers, with samples of {table.n.min():,} to {table.n.max():,}")
    show_coverage(table)

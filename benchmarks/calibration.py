"""Whether error bars and marks mean what they say, on networks chosen at random."""

import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

import gmdist
from benchmarks.timing import header, row
from benchmarks.truth import random_numbers, truth
from benchmarks.wide_truth import wide_truth
from gmdist import GmdistError, Network
from tests.literal import ACTIVATIONS, IID_LAWS, LAWS

#: The marks and the errors of squares were chosen on the cases before these, which would flatter them.
_CASES = range(1200, 1500)
_WIDE_CASES = range(100, 144)
_SEEDS = 3
#: For the truth of one network.
_RANDOM_NUMBERS, _MOST_TRUE_NETWORKS = 3e7, 400_000
#: gmdist's samples are this many times smaller than the truth's.
_SMALLER = (12, 100, 800)


class Case(NamedTuple):
    network: Network
    inputs: list
    true_count: int


def random_case(number):
    """Every activation and law takes its turn; the rest is random."""
    rng = np.random.default_rng([1, number])
    laws = [*LAWS, "normal"]  # twice, since it has estimators of its own
    fields = {
        "activation": list(ACTIVATIONS)[number % len(ACTIVATIONS)],
        "weights": laws[number % len(laws)],
        "biases": str(rng.choice(IID_LAWS)) if rng.random() < 0.5 else "normal",
        "weight_variance": round(float(np.exp(rng.normal(0.6, 0.5))), 2),
        "bias_variance": round(float(10 ** rng.uniform(-2, 0)), 3) * (rng.random() < 0.5),
        "bias_scaling": "fan_in" if rng.random() < 0.2 else "constant",
    }
    inputs = rng.normal(0, np.exp(rng.normal()), (1 + (rng.random() < 0.25), rng.choice([1, 2, 5]))).round(3).tolist()
    while True:
        depth, width = int(51 ** rng.random() ** 1.3), 300 ** rng.random()
        widths = np.ceil(width * np.exp(rng.normal(0, 0.7, depth) * (rng.random() < 0.5)))
        network = Network(widths[: 4 if fields["activation"] == "square" else None], **fields)
        if (count := _RANDOM_NUMBERS / random_numbers(network, inputs)) > 3000:
            return Case(network, inputs, int(min(count, _MOST_TRUE_NETWORKS)))


def true_values(case, number):
    kernel = None
    with suppress(GmdistError):  # these laws have no NNGP
        kernel = gmdist.nngp_kernel(case.network, case.inputs) if len(case.inputs) > 1 else None
    return truth(case.network, case.inputs, case.true_count, np.random.default_rng([2, number]), kernel)


def comparisons(case, true, number, ratios=_SMALLER):
    """A record for each estimate of several samples. Of the layers, the first, the middle one and the last count."""
    depth = len(true["layer_variance"][0])
    layers = sorted({0, depth // 2, depth - 1})
    for seed, smaller in enumerate(ratios * _SEEDS):
        n = max(case.true_count // smaller, 30)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # two inputs may converge with depth
            draws = gmdist.sample(case.network, n, inputs=case.inputs, seed=seed, by_layer=True)
        stats = gmdist.summarize(draws).isel(input=0, input2=1, missing_dims="ignore")
        for name, (value, error) in true.items():
            if f"{name}_exact" in stats and stats[f"{name}_exact"].notnull().all():
                value, error = stats[f"{name}_exact"].values, 0 * error
            columns = [stats[f"{name}{end}"].values for end in ("", "_se", "_reliable")] + [value, error]
            for at in layers if name.startswith("layer_") else [()]:
                yield number, n, name, *(np.asarray(each)[at].item() for each in columns)


def table_of(records):
    table = pd.DataFrame(records, columns=["case", "n", "name", "value", "se", "reliable", "truth", "truth_se"])
    table = table[table.value.notna()]
    # Neither side's arithmetic is better than this.
    rounding = np.where(table.name.str.startswith("mmd2"), 1e-4, 1e-6) * table.truth.abs()
    errors = np.hypot(np.hypot(table.se, table.truth_se), rounding)
    return table.assign(
        score=((table.value - table.truth).abs() / errors).where(table.value != table.truth, 0),
        is_tested=table.truth_se <= np.maximum(table.se / 2, rounding),
    )


def show_coverage(table):
    unreliable = "Marked unreliable", "Of samples of 1,000 or more", "Those would cover"
    header("Statistic", "Estimates", *unreliable, "95% intervals cover", "Worst, in standard errors", "Not tested")
    for name, rows in [*table.groupby("name"), ("All", table)]:
        reliable, doubted = rows[rows.reliable], rows[~rows.reliable & rows.truth.notna()]
        row(
            name if name == "All" else f"`{name}`",
            f"{len(rows):,}",
            f"{1 - rows.reliable.mean():.0%}",
            f"{1 - rows[rows.n >= 1000].reliable.mean():.0%}",
            f"{(doubted.score < 1.96).mean():.0%}" if len(doubted) else "",
            f"{(reliable[reliable.is_tested].score < 1.96).mean():.1%}",
            f"{reliable.score.max():.1f}",
            f"{1 - reliable.is_tested.mean():.0%}",
        )


_SHAPE = ("excess_kurtosis", "mmd2", "mmd2_mixture", "mmd2_paper", "kolmogorov", "wasserstein")
_SPREAD = ("mmd2_limit", "cov_y2", "mixing_cv2")
#: Networks, inputs, and statistics that are exactly zero for them.
TRUE_ZEROS = [
    # The readout's inputs are all ±1, so the output is Gaussian.
    (Network((5, 3), activation="sign"), [[1.0]], (*_SHAPE, *_SPREAD)),
    # Nothing random precedes the last hidden layer.
    (Network([4], activation="softplus", weights="laplace"), [[1.0]], (*_SPREAD, "cov_z2")),
    # The first layer gives ±c, so V is constant; but it is estimated, with heavy-tailed noise.
    (Network((3, 4), activation="tanh", weights="rademacher", weight_variance=4), [[1.0]], _SPREAD),
    (Network((2, 4), activation="sin", weights="rademacher"), [[1.0]], _SPREAD),
    # Orthogonal inputs, with an odd activation and no bias.
    (Network((6, 6), activation="tanh"), [[1.0, 0.0], [0.0, 1.0]], ("covariance",)),
]


def false_resolutions(seeds, sizes):
    for network, inputs, names in TRUE_ZEROS:
        for seed in range(seeds):
            draws = gmdist.sample(network, sizes[seed % len(sizes)], inputs=inputs, seed=seed)
            stats = gmdist.summarize(draws).isel(input=0, input2=1, missing_dims="ignore")
            yield from ((name, bool(stats[f"{name}_resolved"])) for name in names)


def error_bars():
    cases = {number: random_case(number) for number in _CASES}
    records = [each for i, case in cases.items() for each in comparisons(case, true_values(case, i), i)]
    table = table_of(records)
    print(f"\n{len(cases)} networks, with samples of {table.n.min():,} to {table.n.max():,}")
    show_coverage(table)


def wide_case(number):
    """A network whose last hidden layer is up to 3,000 wide, and its input. Every law takes its turn."""
    rng, weights = np.random.default_rng([3, number]), LAWS[number % len(LAWS)]
    width = int(8 * 375 ** rng.random())
    if weights == "orthogonal":
        return Network([width], weights=weights), 1.0
    network = Network(
        [width] if rng.random() < 0.3 else [1, width],
        activation=str(rng.choice([name for name in ACTIVATIONS if name not in ("step", "sign", "sin", "square")])),
        weights=weights,
        biases=str(rng.choice(IID_LAWS)),
        weight_variance=round(float(np.exp(rng.normal(0.3, 0.6))), 2),
        bias_variance=round(float(10 ** rng.uniform(-2, 0)), 3) * (rng.random() < 0.6),
        bias_scaling="fan_in" if rng.random() < 0.4 else "constant",
    )
    return network, round(float(np.exp(rng.normal(0, 0.5))), 2)


def wide_comparisons(number, sizes=(300, 3000, 30_000) * 2):
    network, x = wide_case(number)
    true = wide_truth(network, x)
    for seed, n in enumerate(sizes):
        stats = gmdist.summarize(gmdist.sample(network, n, inputs=[[x]], seed=seed))
        for name, (value, error) in true.items():
            if value > 1e-22:  # the true zeros have a table of their own
                yield number, n, name, *(stats[f"{name}{end}"].item() for end in ("", "_se", "_reliable")), value, error


def wide_error_bars():
    table = table_of([each for number in _WIDE_CASES for each in wide_comparisons(number)])
    print(f"\n{len(_WIDE_CASES)} networks, with true distances of {table.truth.min():.0e} to {table.truth.max():.0e}")
    show_coverage(table)


def true_zeros():
    zeros = pd.DataFrame(false_resolutions(1200, (100, 1000, 20_000)), columns=["name", "resolved"])
    header("A statistic that is exactly zero", "Samples", "Resolved")
    for name, resolved in zeros.groupby("name").resolved:
        row(f"`{name}`", f"{len(resolved):,}", f"{resolved.mean():.2%}")

"""Whether the error bars of `output_law`, of the distances to the NNGP and of the low-noise joint distances hold."""

import warnings

import numpy as np
from scipy import special

import gmdist
from benchmarks.calibration import random_case, show_coverage, table_of
from benchmarks.truth import BATCHES, simulate
from gmdist import Network
from tests.exact_laws import OneLayer, distances, joint_distances, relu_chain

_EXACT_CASES, _RANDOM_CASES, _JOINT_CASES = range(67), range(1200, 1250), range(24)
_SIZES, _SEEDS = (300, 3000, 20_000), 2
#: Where the law is asked, in standard deviations of the NNGP.
_POINTS = np.array([0.5, 2.0, 4.0, 6.0, 9.0])
_READOUTS = ("normal", "uniform", "laplace", "rademacher", "truncated_normal", "student_t(5)", "student_t(10)")


def _records(number, count, stats, true):
    for name, (value, error) in true.items():
        if name in stats:
            yield number, count, name, *(stats[name + end].item() for end in ("", "_se", "_reliable")), value, error


def _exact_case(number):
    """A network, its input, its exact law, and its NNGP's variance."""
    rng = np.random.default_rng([3, number])
    if number % 2:
        typical = 10 ** rng.uniform(0, 4)
        widths = np.ceil(typical * np.exp(rng.normal(0, 0.5, int(20 ** rng.random())))).astype(int).tolist()
        return Network(widths), 0.5**0.5, relu_chain(widths), 1.0
    law = OneLayer(
        int(24 * 40 ** rng.random()),
        str(rng.choice(["relu", "tanh", "gelu", "abs"])),
        _READOUTS[number // 2 % len(_READOUTS)],
        str(rng.choice(["normal", "normal", "uniform", "laplace", "rademacher"])),
        round(float(10 ** rng.uniform(-2, 0)), 3) * (rng.random() < 0.5),
    )
    return Network(layers=law.layers), 1.0, law, law.variance


def against_exact_laws(number):
    network, x, exact, variance = _exact_case(number)
    true = {name: (value, 1e-4 * value) for name, value in distances(exact.sf, variance).items()}
    points = _POINTS * np.sqrt(variance)
    tails, densities = (
        exact.sf(points),
        (exact.sf(points * (1 - 1e-4)) - exact.sf(points * (1 + 1e-4))) / (2e-4 * points),
    )
    # A Fourier integral has an absolute error, which a far tail does not survive.
    floor = 1e-9 if isinstance(exact, OneLayer) else 1e-15
    for seed, count in enumerate(_SIZES * _SEEDS):
        draws = gmdist.sample(network, count, inputs=[[x]], seed=seed)
        yield from _records(number, count, gmdist.summarize(draws), true)
        law = gmdist.output_law(draws)
        for method, values in (("sf", tails), ("pdf", densities)):
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                found, errors = getattr(law, method)(points), getattr(law, f"{method}_se")(points)
            for i in np.flatnonzero(tails > 100 * floor):
                is_reliable = points[i] <= law.reliable_range[1]
                yield number, count, f"output_law.{method}", found[i], errors[i], is_reliable, values[i], floor


def _tail_of(network, batch):
    """Given the last hidden layer, where that law is Gaussian; and otherwise from the outputs."""
    if network.weights == "normal" and (network.biases == "normal" or not network.bias_variance):
        bias = network.bias_variance / (network.widths[-1] if network.bias_scaling == "fan_in" else 1)
        v = batch.columns["u"] + bias
        logs = np.log(v[v > 0]) if v.any() else np.zeros(0)
        bins = np.unique(np.rint(logs / (min(logs.std(), 1) / 30 + 1e-12)), return_inverse=True)[1] if v.any() else []
        masses = np.bincount(bins, batch.weights[v > 0])
        stds = np.sqrt(np.bincount(bins, (batch.weights * v)[v > 0]) / masses)
        return lambda x: special.ndtr(-x[:, None] / stds) @ masses, True
    order = np.argsort(-np.abs(batch.output[:, 0]))
    sizes, above = np.abs(batch.output[order, 0]), np.r_[0, np.cumsum(batch.weights[order])] / 2
    return lambda x: above[np.searchsorted(-sizes, -x)], False


def against_literal_networks(number):
    network, inputs, true_count = random_case(number)
    inputs = inputs[:1]
    if not np.isfinite(gmdist.summarize(gmdist.sample(network, 30, inputs=inputs)).get("kolmogorov_nngp", np.nan)):
        return  # it has no NNGP
    fields = ("activation", "weight_variance", "bias_variance", "bias_scaling")
    normal = Network(network.widths, **{name: getattr(network, name) for name in fields})
    variance = gmdist.nngp_kernel(normal, inputs).item()
    rng = np.random.default_rng([4, number])
    tails, are_smooth = zip(
        *(_tail_of(network, simulate(network, inputs, true_count // BATCHES, rng)) for _ in range(BATCHES)), strict=True
    )
    parts = [distances(each, variance) for each in tails]
    whole = distances(lambda x: np.mean([each(x) for each in tails], axis=0), variance)
    true = {}
    for name in whole if are_smooth[0] else ("kolmogorov_nngp", "wasserstein_nngp"):
        values = np.array([each[name] for each in parts])
        # Noise inflates the truth too. A batch shows by how much, since it has √8 times as much of it.
        true[name] = whole[name], np.hypot(values.std(ddof=1) / BATCHES**0.5, (values.mean() - whole[name]) / 2)
    for seed, smaller in enumerate((12, 100, 400) * _SEEDS):
        count = max(true_count // smaller, 30)
        draws = gmdist.sample(network, count, inputs=inputs, seed=seed)
        yield from _records(number, count, gmdist.summarize(draws), true)


def at_two_inputs(number):
    rng = np.random.default_rng([5, number])
    network = Network(
        np.ceil(300 ** rng.random(1 + number % 3)),
        activation=str(rng.choice(["relu", "leaky_relu(0.25)", "linear", "abs"])),
        weight_variance=round(float(rng.uniform(1, 2)), 2),
        bias_variance=0.2 * (number % 2),
    )
    inputs = rng.normal(size=(2, 3)).round(3)
    true = joint_distances(network, inputs, gmdist.nngp_kernel(network, inputs), 24_000, rng)
    for seed, count in enumerate((200, 1000, 3000) * 2 * _SEEDS):
        draws = gmdist.sample(network, count, inputs=inputs, seed=seed, keep=["kernel"])
        yield from _records(number, count, gmdist.summarize(draws), true)


def law_error_bars():
    for words, compare, cases in (
        ("networks whose law is known exactly", against_exact_laws, _EXACT_CASES),
        ("random chains that have an NNGP, against literal networks", against_literal_networks, _RANDOM_CASES),
        ("chains at two inputs that keep their kernel", at_two_inputs, _JOINT_CASES),
    ):
        table = table_of([each for number in cases for each in compare(number)])
        print(f"\n{table.case.nunique()} {words}, with samples of {table.n.min():,} to {table.n.max():,}")
        show_coverage(table)

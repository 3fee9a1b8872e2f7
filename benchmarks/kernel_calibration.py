"""Whether the error bars and marks of kept kernels, log norms and the mean hold, on networks chosen at random.

The truth is exact where theory gives it. Otherwise plain NumPy finds it from a far larger sample, with another seed.
That sample is gmdist's own, which the tests compare with literal networks and autograd.
"""

import warnings

import numpy as np

import gmdist
from benchmarks.calibration import random_case, show_coverage, table_of
from benchmarks.layered_calibration import random_layered
from gmdist import GmdistError, Network
from gmdist.network.inputs import as_inputs
from gmdist.sampling.cost import seconds_per_network
from gmdist.sampling.ensemble import KEEPABLE, Ensemble
from gmdist.sampling.methods.choice import method_for

#: Every fourth is a network of layers, and the rest are chains.
_CASES = range(3000, 3096)
_TRUTH_SECONDS, _FEWEST_TRUE_NETWORKS, _MOST_TRUE_NETWORKS = 0.7, 6000, 120_000
_BATCHES, _TRUTH_SEED = 20, 1000
#: gmdist's samples are this many times smaller than the truth's.
_SMALLER = (12, 12, 60, 60, 400, 400)


def kernel_case(number):
    """A network and two inputs."""
    if number % 4:
        network, inputs, _ = random_case(number - number // 4)
    else:
        layered, _ = random_layered(number // 4)
        network, inputs = Network(layers=layered.tables, **layered.laws), layered.inputs
    first, rng = np.array(inputs[0]), np.random.default_rng([5, number])
    return network, np.stack([first, rng.uniform(-1, 1) * first + rng.normal(0, np.abs(first).mean(), first.shape)])


def _drawn(network, inputs, count, seed):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # two inputs may converge with depth
        return gmdist.sample(network, count, inputs=inputs, seed=seed, by_layer=True, keep=KEEPABLE)


def _of_a_kernel(name, k):
    unit = np.sqrt(k[:, 0, 0].mean()) * np.sqrt(k[:, 1, 1].mean())
    return {
        (f"{name}_mean", 0): k[:, 0, 0].mean(),
        (f"{name}_mean", 1): k[:, 0, 1].mean(),
        (f"{name}_fluctuation", 0): np.std(k[:, 0, 0] / k[:, 0, 0].mean(), ddof=1),
        (f"{name}_fluctuation", 1): np.std(k[:, 0, 1] / unit, ddof=1),
    }


def _of_a_norm(name, norms):
    logs = np.log(norms[norms > 0])
    found = {"mean": logs.mean(), "variance": logs.var(ddof=1), "left_out": np.mean(norms == 0)}
    return {(f"{name}_{each}", 0): value for each, value in found.items()}


def _of_a_correlation(name, k, stats):
    rho = k[:, 0, 1] / (np.sqrt(k[:, 0, 0]) * np.sqrt(k[:, 1, 1]))
    alive = rho[np.isfinite(rho)]
    return {
        (f"{name}_quantile", 1): np.quantile(alive if len(alive) else rho, stats["quantile"].values),
        (f"{name}_above", 1): np.mean(alive[:, None] > stats["threshold"].values + 1e-6, axis=0),
        (f"{name}_left_out", 1): np.mean(~np.isfinite(rho)),
    }


def _four_point(k, y, readout):
    if readout.is_gaussian:
        c = np.cov([k[:, 0, 0], k[:, 0, 1], k[:, 1, 1]])
        of_the_bias = readout.laws.bias_law.cumulant * readout.bias_variance**2
        aabb, aaab = c[0, 2] + 2 * c[1, 1] + of_the_bias, 3 * c[0, 1] + of_the_bias
    else:
        (aa, ab), (_, bb) = y.T @ y / len(y)
        aabb, aaab = np.mean(y[:, 0] ** 2 * y[:, 1] ** 2) - aa * bb - 2 * ab**2, np.mean(y[:, 0] ** 3 * y[:, 1])
        aaab -= 3 * aa * ab
    return {("four_point_aabb", 1): aabb, ("four_point_aaab", 1): aaab}


def _in_numpy(draws, rows, layer, readout, stats):
    """By each statistic's name and its second input. The first input is always 0."""
    kernel, ntk, norms, y = (draws[name].values[rows] for name in ("kernel", "ntk", "jacobian_norm", "output"))
    hidden = draws["layer_kernel"].values[rows, :, :, layer]
    return {
        ("mean", 0): y[:, 0].mean(),
        **_of_a_kernel("kernel", kernel),
        **_of_a_kernel("layer_kernel", hidden),
        **_of_a_kernel("ntk", ntk),
        **_of_a_norm("log_norm", kernel[:, 0, 0]),
        **_of_a_norm("layer_log_norm", hidden[:, 0, 0]),
        **_of_a_norm("log_jacobian_norm", norms[:, 0]),
        **_of_a_correlation("correlation", kernel, stats),
        **_of_a_correlation("layer_correlation", hidden, stats),
        **_four_point(kernel, y, readout),
    }


def _true_values(draws, *arguments):
    """With their errors, from independent batches."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # every network may be dead
        whole = _in_numpy(draws, slice(None), *arguments)
        parts = [_in_numpy(draws, slice(start, None, _BATCHES), *arguments) for start in range(_BATCHES)]
        errors = {key: np.std([part[key] for part in parts], axis=0, ddof=1) / _BATCHES**0.5 for key in whole}
    return {key: (whole[key], errors[key]) for key in whole}


def kernel_comparisons(number):
    """A record for each estimate of several samples. Of the layers, the middle one counts."""
    network, inputs = kernel_case(number)
    ensemble = Ensemble(network, as_inputs(inputs), 0, by_layer=True, keep=KEEPABLE)
    try:
        count = _TRUTH_SECONDS / seconds_per_network(method_for(ensemble))
        count = int(np.clip(count, _FEWEST_TRUE_NETWORKS, _MOST_TRUE_NETWORKS))
        large = _drawn(network, inputs, count, _TRUTH_SEED)
        sizes = [max(count // smaller, 30) for smaller in _SMALLER]
        samples = [gmdist.summarize(_drawn(network, inputs, n, seed)) for seed, n in enumerate(sizes)]
    except GmdistError:  # it leaves float64's range, or its two inputs merge
        return
    layer = len(ensemble.architecture.hidden) // 2
    true = _true_values(large, layer, ensemble.architecture.readout, samples[0])
    for n, stats in zip(sizes, samples, strict=True):
        for (name, second), (value, error) in true.items():
            at = {"input": 0, "input2": second, "layer": layer}
            columns = [stats.variables.get(name + end) for end in ("", "_se", "_reliable", "_exact")]
            *found, exact = (
                np.nan if each is None else each.isel(at, missing_dims="ignore").values for each in columns
            )
            truth = (exact, 0.0) if np.isfinite(exact).all() else (value, error)
            for each in zip(*map(np.ravel, np.broadcast_arrays(*found, *truth)), strict=True):
                yield number, n, name, *(part.item() for part in each)


def kernel_error_bars():
    table = table_of([record for number in _CASES for record in kernel_comparisons(number)])
    print(f"\n{table.case.nunique()} networks, with samples of {table.n.min():,} to {table.n.max():,}")
    show_coverage(table)

"""Everything in the library but the sampler and the kernel, against what a user would write."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import scipy.stats
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import pdist
from scipy.special import ndtr
from sklearn.metrics.pairwise import rbf_kernel

import gmdist
from benchmarks.timing import best, duration, header, one_thread, ratio, row
from gmdist.io.arrays import read_numbers

RNG = np.random.default_rng(0)


def compare(name, ours, baseline, theirs):
    ours, theirs = best(ours, 3), best(theirs, 2)
    row(name, duration(ours), f"{baseline}: {duration(theirs)}", ratio(theirs / ours))


def double_sum(x):
    """The biased MMD² to a Gaussian."""
    y, m = scipy.stats.zscore(x), x.shape[1]
    pairs = (2 * np.exp(-pdist(y, "sqeuclidean") / 2).sum() + len(y)) / len(y) ** 2
    return pairs - 2 * np.exp(-(y * y).sum(1) / 4).mean() / 2 ** (m / 2) + 3 ** (-m / 2)


def scipy_statistics(outputs, with_mmd=False):
    for values in outputs.T:
        scipy.stats.describe(values)
        scipy.stats.kstest(scipy.stats.zscore(values), "norm")
        scipy.stats.wasserstein_distance(values, values[::-1])
        if with_mmd:
            double_sum(values[:, None])


def statistics():
    for n, inputs, with_mmd in (
        (3001, 1, False),
        (3001, 1, True),
        (3001, 100, True),
        (30_001, 10, False),
        (3_000_001, 1, False),
    ):
        draws = gmdist.sample(gmdist.Network((37, 37)), n, inputs=RNG.standard_normal((inputs, 7)))
        compare(
            f"`summarize`, {n:,} draws × {inputs}",
            partial(gmdist.summarize, draws),
            "SciPy's moments, KS and W1" + (", and a double sum" if with_mmd else " alone"),
            partial(scipy_statistics, draws.output.values, with_mmd),
        )
    draws, points = draws.isel(sample=slice(30_001)), np.linspace(-5, 5, 301)
    compare(
        "`limit_mixture` of 30,001 draws, its CDF at 301 points",
        lambda: gmdist.limit_mixture(draws).cdf(points),
        "A mean of Gaussian CDFs",
        lambda: ndtr(points / np.sqrt(draws.mixing_variance.values)).mean(0),
    )


def two_sample_sums(x, y, permutations):
    pooled, signs = np.vstack([x, y]), np.repeat([1 / len(x), -1 / len(y)], [len(x), len(y)])
    gram = rbf_kernel(pooled, gamma=0.5)
    return [each @ gram @ each for each in [signs, *(RNG.permutation(signs) for _ in range(permutations))]]


def distances():
    for n, m in ((37, 1), (37, 7), (3001, 1), (3001, 7)):
        x, y = RNG.standard_normal((2, n, m))
        repeats = 999 * (n < 100)
        compare(
            f"`mmd_to_gaussian`, {n:,} × {m}",
            partial(gmdist.mmd_to_gaussian, x),
            "A double sum" + (", and 999 for a p-value" if repeats else " alone"),
            lambda x=x, repeats=repeats: [double_sum(each) for each in (x, *RNG.standard_normal((repeats, *x.shape)))],
        )
        compare(
            f"`mmd`, {n:,} × {m} a side",
            partial(gmdist.mmd, x, y, 1.0),
            "scikit-learn's kernel" + (", and 999 permutations" if repeats else " alone"),
            partial(two_sample_sums, x, y, repeats),
        )


def dense_gp(x, y, test):
    def kernel(a, b):
        norms = np.outer(*(np.linalg.norm(each, axis=1) for each in (a, b)))
        c = np.clip(a @ b.T / norms, -1, 1)
        return norms * (np.sqrt(1 - c * c) + (np.pi - np.arccos(c)) * c) * 2 / np.pi / a.shape[1]

    return kernel(test, x) @ cho_solve(cho_factor(kernel(x, x) + 0.01 * np.eye(len(x))), y)


def regression():
    for n in (301, 3001):
        x = RNG.standard_normal((n, 37))
        compare(
            f"`NNGPRegressor`, {n:,} × 37",
            lambda x=x: gmdist.NNGPRegressor(1, "relu", 2.0, 0.0, 0.01).fit(x, x[:, 0]).predict(x[:300]),
            "Dense NumPy and SciPy",
            partial(dense_gp, x, x[:, 0], x[:300]),
        )


def files():
    with tempfile.TemporaryDirectory() as folder:
        for n, m in ((1_000_001, 1), (30_001, 37)):
            np.savetxt(path := Path(folder, "x.csv"), RNG.standard_normal((n, m)), delimiter=",")
            compare(
                f"Reading a CSV file, {n:,} × {m}",
                partial(read_numbers, path),
                "`np.loadtxt`",
                partial(np.loadtxt, path, delimiter=","),
            )


def others():
    header("Work, on one thread", "gmdist", "Baseline", "Ratio")
    with one_thread():
        for rows in (statistics, distances, regression, files):
            rows()

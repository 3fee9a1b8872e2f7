"""How often each test rejects a true null hypothesis, at 5% and at 0.1%."""

import numpy as np

import gmdist
from benchmarks.timing import header, one_thread, row


def gaussian(n, m, **options):
    return lambda rng: gmdist.mmd_to_gaussian(rng.standard_normal((n, m)), **options)


def two_samples(law, n, other, m):
    return lambda rng: gmdist.mmd(law(rng, (n, m)), law(rng, (other, m)))


def rare(share):
    """Rows of zeros, but for a share of Gaussian ones."""
    return lambda rng, shape: rng.standard_normal(shape) * (rng.random((shape[0], 1)) < share)


def exponential(rng, shape):
    return rng.exponential(size=shape)


def counts(rng, shape):
    return rng.poisson(0.5, shape)


#: Each case's test, and its number of runs.
CASES = {
    "`mmd_to_gaussian`, 8 × 1": (gaussian(8, 1), 10_000),
    "`mmd_to_gaussian`, 30 × 1": (gaussian(30, 1), 10_000),
    "`mmd_to_gaussian`, 20,000 × 1": (gaussian(20_000, 1), 5000),
    "`mmd_to_gaussian`, 12 × 10": (gaussian(12, 10), 10_000),
    "`mmd_to_gaussian`, 40 × 5": (gaussian(40, 5), 10_000),
    "`mmd_to_gaussian`, 300 × 30": (gaussian(300, 30), 5000),
    "`mmd_to_gaussian`, 150 × 100": (gaussian(150, 100), 3000),
    "`mmd_to_gaussian`, 100 × 30, bandwidth 1": (gaussian(100, 30, bandwidth=1), 5000),
    "`mmd_to_gaussian`, 20 × 1, with `cov`": (gaussian(20, 1, cov=1), 10_000),
    "`mmd_to_gaussian`, 20 × 50, with `cov`": (gaussian(20, 50, cov=1), 10_000),
    "`mmd`, exponential, 8 and 40 × 3": (two_samples(exponential, 8, 40, 3), 5000),
    "`mmd`, exponential, 700 and 3,000 × 1": (two_samples(exponential, 700, 3000, 1), 5000),
    "`mmd`, exponential, 500 and 500 × 10": (two_samples(exponential, 500, 500, 10), 500),
    "`mmd`, Poisson, 600 and 2,000 × 1": (two_samples(counts, 600, 2000, 1), 2000),
    "`mmd`, 1% of rows not zero, 600 and 3,000 × 1": (two_samples(rare(0.01), 600, 3000, 1), 2000),
    "`mmd`, 5% of rows not zero, 100 and 200 × 2": (two_samples(rare(0.05), 100, 200, 2), 3000),
}


def p_values():
    header("Test, and samples × columns", "Runs", "Rejected at 5%", "At 0.1%", "Least p")
    with one_thread():
        for seed, (name, (test, runs)) in enumerate(CASES.items()):
            rng = np.random.default_rng(seed)
            p = np.array([test(rng).p_value for _ in range(runs)])
            row(name, f"{runs:,}", f"{np.mean(p <= 0.05):.1%}", f"{np.mean(p <= 0.001):.2%}", f"{p.min():.1g}")

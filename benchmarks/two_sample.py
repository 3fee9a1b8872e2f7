"""The two-sample MMD beside frouros and KeOps, whose interpreter is named by $MMD_PEERS_PYTHON."""

import os
import subprocess

import numpy as np

import gmdist
from benchmarks.timing import best, duration, header, ratio, row

DATA = "x, y = np.random.default_rng(0).normal([[[0.0]], [[0.1]]], 1, (2, 30_000, {m})); h = {m} ** 0.5"
PEERS = {
    "frouros": """
from functools import partial
from frouros.detectors.data_drift import MMD
from frouros.utils.kernels import rbf_kernel
def mmd(x, y):
    detector = MMD(kernel=partial(rbf_kernel, sigma=h), chunk_size=1000)
    detector.fit(X=x)
    return detector.compare(X=y)[0].distance
""",
    "KeOps": """
from pykeops.numpy import LazyTensor
def total(a, b):
    return (-LazyTensor(a[:, None] / h).sqdist(LazyTensor(b[None] / h)) / 2).exp().sum(1).sum()
def mmd(x, y):
    n = len(x)
    return (total(x, x) + total(y, y) - 2 * n) / n / (n - 1) - 2 * total(x, y) / n**2
""",
}
TIMED = (
    "mmd(x[:2000], y[:2000]); start = time.perf_counter(); value = mmd(x, y); print(time.perf_counter() - start, value)"
)


def two_sample():
    header("30,000 samples each, on every core", "gmdist, with error and p-value", *PEERS, "Ratio to the faster")
    for m in (1, 10):
        x, y = np.random.default_rng(0).normal([[[0.0]], [[0.1]]], 1, (2, 30_000, m))
        ours, theirs = best(lambda x=x, y=y, m=m: gmdist.mmd(x, y, m**0.5), 5 if m == 1 else 1), []
        for code in PEERS.values():
            script = "\n".join(["import time, numpy as np", DATA.format(m=m), code, TIMED])
            took, value = map(
                float, subprocess.check_output([os.environ["MMD_PEERS_PYTHON"], "-c", script], text=True).split()[-2:]
            )
            theirs.append(took)
        np.testing.assert_allclose(value, gmdist.mmd(x, y, m**0.5).mmd2, rtol=1e-6)
        row(f"{m} dimension{'s' * (m > 1)}", *map(duration, [ours, *theirs]), ratio(min(theirs) / ours))

"""How far the headline rows are from what the machine can do."""

import numba
import numpy as np
from scipy.linalg import blas

import gmdist
from benchmarks.timing import best, duration, header, one_thread, per_item, row
from gmdist.runtime import lanes
from gmdist.sampling.backends.cpu import generator, products


def limits():
    @numba.njit
    def words(count, out):
        state, total = products.start_stream((1, 2, 0, 0, 0, 0), 0, 0), lanes.full(0, np.uint32)
        for _ in range(count):
            state, word = generator.next_word(state)
            total = total ^ word
        lanes.store(out, 0, total)

    header("Work", "gmdist", "Limit", "Share")
    with one_thread():
        raw = 16e7 / best(lambda: words(10**7, np.empty(16, np.uint32)))
        made = (
            2
            * 512**2
            / per_item(
                lambda n: gmdist.sample(gmdist.Network(width=512, depth=3, weights="uniform", activation="abs"), n)
            )
        )
        row(
            "Uniform weights made and used",
            f"{made / 1e9:.1f}e9 a second",
            f"The generator alone: {raw / 1e9:.1f}e9",
            f"{made / raw:.0%}",
        )
        x = np.random.default_rng(0).standard_normal(10**7)
        took, read = best(lambda: gmdist.mmd_to_gaussian(x)), 2 * best(x.max)
        row("MMD of 10⁷ samples", duration(took), f"Reading them twice: {duration(read)}", f"{read / took:.0%}")
        a, n = np.asfortranarray(x[: 2048**2].reshape(2048, -1)), 8192
        peak = 2 * 2048**3 / best(lambda: blas.dgemm(1.0, a, a), 2)
        rate = (
            n**3
            / 3
            / best(lambda: gmdist.NNGPRegressor(1, "relu", 2.0, 0.0, 0.01).fit(x[: 8 * n].reshape(n, 8), x[:n]), 1)
        )
        row(
            "Fitting 8,192 points",
            f"{rate / 1e9:.0f} GFLOP/s",
            f"A matrix product: {peak / 1e9:.0f}",
            f"{rate / peak:.0%}",
        )

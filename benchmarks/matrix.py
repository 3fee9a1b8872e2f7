"""Every activation, law and shape at sizes that nothing was tuned to, each against its fastest baseline."""

import numpy as np
import scipy.stats
import torch
from scipy.linalg import blas, cho_factor, cho_solve
from torch import nn

import gmdist
from benchmarks.baselines import batched_torch
from benchmarks.headline import sampler_times
from benchmarks.timing import best, duration, header, one_thread, per_item, ratio, row
from gmdist.network import activations, laws

SHAPES = {
    "3 × 3": (3, 3),
    "11 × 3": (11, 3),
    "37 × 3": (37, 3),
    "37 × 40": (37, 40),
    "3,001 × 1": (3001, 1),
    "701 × 2": (701, 2),
}


def cell(width, depth, inputs=1, **fields):
    x = np.random.default_rng(0).standard_normal((inputs, 1 if inputs == 1 else 7))
    ours, theirs = sampler_times(gmdist.Network(width=width, depth=depth, **fields), x, 0.03)
    return ratio(min(theirs.values()) / ours)


def matrix():
    header("Law, activation, inputs", *SHAPES)
    for weights in laws.NAMES:
        for activation, inputs in (
            ("relu", 1),
            ("tanh", 1),
            *([("relu", 10), ("tanh", 100)] * (weights in ("normal", "uniform", "orthogonal"))),
        ):
            row(
                f"{weights}, {activation}, {inputs}",
                *(cell(*shape, inputs, weights=weights, activation=activation) for shape in SHAPES.values()),
            )
    header("Activation", "normal, 11 × 3", "normal, 37 × 3", "uniform, 11 × 3", "uniform, 37 × 3")
    for activation in activations.NAMES:
        row(
            activation,
            *(
                cell(width, 3, weights=weights, activation=activation, weight_variance=1)
                for weights in ("normal", "uniform")
                for width in (11, 37)
            ),
        )


def others():
    rng = np.random.default_rng(0)
    header("Work, on one thread", "gmdist", "Baseline", "", "Ratio")

    def compare(name, ours, baseline, theirs):
        ours, theirs = best(ours, 3), best(theirs, 2)
        row(name, duration(ours), baseline, duration(theirs), ratio(theirs / ours))

    def model():
        return nn.Sequential(nn.Linear(7, 37), nn.GELU(), nn.Linear(37, 1))

    batch, x = torch.randn(3, 7), rng.standard_normal((3001, 37))
    y = np.sin(x[:, 0])

    def loop():
        with torch.no_grad():
            return torch.stack([model()(batch) for _ in range(3000)])

    def dense_gp():
        def kernel(a, b):
            norms = np.outer(*(np.linalg.norm(each, axis=1) for each in (a, b)))
            c = np.clip(a @ b.T / norms, -1, 1)
            return norms * (np.sqrt(1 - c * c) + (np.pi - np.arccos(c)) * c) * 2 / np.pi / a.shape[1]

        return kernel(x[:300], x) @ cho_solve(cho_factor(kernel(x, x) + 0.01 * np.eye(len(x))), y)

    with one_thread():
        compare(
            "`sample_module`, 3,000 small modules",
            lambda: gmdist.sample_module(model, 3000, inputs=batch),
            "A plain loop",
            loop,
        )
        for n in (3001, 3_000_001):
            draws = gmdist.sample(gmdist.Network((37, 37)), n)
            values = draws.output.values[:, 0]

            def few(values=values):
                scipy.stats.describe(values)
                scipy.stats.kstest(scipy.stats.zscore(values), "norm")
                scipy.stats.wasserstein_distance(values, values[::-1])

            compare(
                f"`summarize`, {n:,} draws: every statistic",
                lambda draws=draws: gmdist.summarize(draws),
                "SciPy: moments, KS and W1 only",
                few,
            )
        compare(
            "`NNGPRegressor`, 3,001 × 37",
            lambda: gmdist.NNGPRegressor(1, noise=0.01).fit(x, y).predict(x[:300]),
            "NumPy and SciPy, dense",
            dense_gp,
        )
        header("Kernel of 1,001 × 37, depth 5", *activations.NAMES)
        kernels = (
            best(lambda name=name: gmdist.nngp_kernel(gmdist.Network(depth=5, activation=name), x[:1001]), 2)
            for name in activations.NAMES
        )
        row("Time", *map(duration, kernels))


def limits():
    """How far the headline rows are from what the machine can do."""
    import numba

    from gmdist.sampling import fused, generator, lanes

    @numba.njit
    def words(count, out):
        state, total = fused.start_stream((1, 2, 0, 0, 0, 0), 0, 0), lanes.full(0, np.uint32)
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
        rate = n**3 / 3 / best(lambda: gmdist.NNGPRegressor(1, noise=0.01).fit(x[: 8 * n].reshape(n, 8), x[:n]), 1)
        row(
            "Fitting 8,192 points",
            f"{rate / 1e9:.0f} GFLOP/s",
            f"A matrix product: {peak / 1e9:.0f}",
            f"{rate / peak:.0%}",
        )


def gpu():
    header(f"Work on {torch.cuda.get_device_name()}", "gmdist", "Batched torch", "Ratio")
    for weights, width in (("uniform", 512), ("uniform", 10), ("laplace", 512), ("normal", 1000)):
        network = gmdist.Network(
            width=width, depth=3, weights=weights, activation="tanh" if weights == "normal" else "relu"
        )
        ours = per_item(lambda n, network=network: gmdist.sample(network, n, device="cuda"), 2)
        theirs = per_item(lambda n, network=network: batched_torch(network, np.ones((1, 1)), n, "cuda"), 2)
        row(f"{weights}, {network.activation}, {width:,} × 3", duration(ours), duration(theirs), ratio(theirs / ours))

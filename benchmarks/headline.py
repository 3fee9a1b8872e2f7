"""The headline ratios."""

import tempfile
from dataclasses import replace
from unittest.mock import patch

import finufft
import numpy as np

import gmdist
from benchmarks.baselines import baselines_for, linear_loop
from benchmarks.timing import best, command, duration, header, one_thread, per_item, ratio, row
from gmdist.summary.declaration import DECLARED, Estimated
from gmdist.sweep.request import make_request
from gmdist.sweep.spec.grid import points
from gmdist.theory import tails
from tests.reference import rows

ONE_INPUT = np.ones((1, 1))


def sampler_times(network, x=ONE_INPUT, budget=0.5):
    """Seconds a network: gmdist's, then each baseline's."""
    with one_thread():
        theirs = {
            name: per_item(lambda n, run=run: run(network, x, n), budget)
            for name, run in baselines_for(network).items()
        }
        return per_item(lambda n: gmdist.sample(network, n, inputs=x), budget), theirs


def sampler():
    header("Work", "gmdist", "nn.Linear loop", "batched torch", "NumPy SFC64", "Ratio to the fastest")
    for weights, activation, width in (
        ("uniform", "relu", 512),
        ("uniform", "relu", 10),
        ("normal", "tanh", 1000),
        ("normal", "relu", 1000),
    ):
        ours, theirs = sampler_times(gmdist.Network(width=width, depth=3, weights=weights, activation=activation))
        row(
            f"{weights}, {activation}, {width:,} × 3",
            *map(duration, [ours, *theirs.values()]),
            ratio(min(theirs.values()) / ours),
        )
    with one_thread():
        wide = per_item(lambda n: gmdist.sample(gmdist.Network(width=10**9, depth=3), n), 0.5)
    row("normal, relu, 10⁹ × 3", duration(wide), "", "", "", f"costs {ratio(wide / ours)} the row above")


def mmd():
    x = np.random.default_rng(0).standard_normal(10**7)
    step = 2 * np.pi / (18 + 9)  # the frequencies that the same integral needs
    angles, ones = x * step, np.ones(len(x), complex)
    header("Work", "gmdist", "FINUFFT", "Ratio")
    with one_thread():
        ours = best(lambda: gmdist.mmd_to_gaussian(x))
        theirs = best(lambda: finufft.nufft1d1(angles, ones, 2 * int(9 / step) + 1, eps=1e-10, nthreads=1), 3)
    row(
        "MMD of 10⁷ samples, with its error and p-value",
        duration(ours),
        duration(theirs),
        ratio(theirs / ours),
    )


def paper():
    request = make_request("paper")
    ensembles = [request.experiment.cell(point).ensemble for point in points(request.experiment.axes)]
    networks = len(ensembles) * request.spec.samples

    def loop(rebuild):
        return (
            best(lambda: [linear_loop(e.network, e.inputs.rows, 200, rebuild) for e in ensembles], 1)
            / 200
            / len(ensembles)
        )

    redrawn, rebuilt = loop(False), loop(True)
    print(
        f"\nnn.Linear loop on the same grid: {duration(redrawn)} a network redrawn in place, "
        f"{duration(rebuilt)} rebuilt"
    )
    header("Command", "Wall time", "A network", "Ratio to redrawn", "Ratio to rebuilt", "Largest worker")
    for flags in ([], ["--no-prefect"]):
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(command("run", "paper", *flags, cwd=folder))
        wall, _, memory = sorted(runs)[1]
        each = wall / networks
        name = " ".join(["gmdist run paper", *flags])
        row(
            f"`{name}`",
            duration(wall),
            duration(each),
            ratio(redrawn / each),
            ratio(rebuilt / each),
            f"{memory / 1e9:.2f} GB",
        )


def reduction():
    """The paper's reduction, and the same without the mixture, the two CDF distances, theory and the marks."""
    experiment = make_request("paper").experiment
    cells = [experiment.cell(point) for point in list(points(experiment.axes))[::7]]
    draws = [cell.draw(range(50_000), "cpu", 1) for cell in cells]

    def reduce():
        tails._verdicts.cache_clear()  # a run meets each cell once
        for cell, each in zip(cells, draws, strict=True):
            cell.second_pass(cell.first_pass().over_arrays(each)).over_arrays(each)

    names = "variance", "excess_kurtosis", "zero_fraction", "mmd2", "p_value", "histogram", "mmd2_paper"
    unmarked = dict.fromkeys(("verdict", "exact", "first_order", "samples_needed"))
    plain = {
        name: replace(each, **unmarked) if isinstance(each, Estimated) else each
        for name, each in DECLARED.items()
        if name in (*names, "cov_y2", "cov_z2", "mixing_cv2")
    }
    with one_thread():
        whole = best(reduce, 3)
        with patch.dict(DECLARED, plain, clear=True):
            basic = best(reduce, 3)
    header("Reducing a cell of `paper`, without reading it", "The basic statistics", "All", "Ratio")
    row("50,000 draws", duration(basic / len(cells)), duration(whole / len(cells)), ratio(whole / basic))


def paper_distances():
    """The paper's own network against tests/reference/paper_mmd.csv. Its widest row takes some minutes."""
    names = "mmd2", "mmd2_mixture", "mmd2_limit"
    header("Widths", *(f"`{name}`: value, ratio to the reference, gap in errors" for name in names), "C/d²")
    for true in rows("paper_mmd.csv"):
        network = gmdist.Network((true.d1, true.d2, true.d3), init="pytorch")
        stats = gmdist.summarize(gmdist.sample(network, 500_000, inputs=[[1.5409960746765137]]))
        cells = []
        for name in names:
            value, expected = stats[name].item(), getattr(true, name)
            error = np.hypot(stats[f"{name}_se"].item(), getattr(true, f"{name}_se"))
            cells.append(f"{value:.3e}, {value / expected:.3f}, {abs(value - expected) / error:.1f}")
        row(network.widths, *cells, f"{stats.mmd2_mixture_first_order.item():.3e}")

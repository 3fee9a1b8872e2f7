"""Sampling on a CUDA device, against its two targets: batched torch on the card, and gmdist on the node's cores."""

from functools import partial

import numpy as np
import torch

import gmdist
from benchmarks.baselines import batched_torch
from benchmarks.sampling import SHAPES
from benchmarks.timing import duration, header, per_item, ratio, row
from gmdist.network import laws
from gmdist.runtime.threads import default_threads

#: How many times quicker than batched torch uniform weights at 512 × 3 must be.
TARGET = 10


def seconds_a_network(network, x, device, budget):
    return per_item(lambda n: gmdist.sample(network, n, inputs=x, device=device), budget)


def against_batched_torch():
    """Returns the ratio of the first row."""
    header(f"Work on {torch.cuda.get_device_name()}", "gmdist", "Batched torch", "Ratio")
    ratios, x = [], np.ones((1, 1))
    for weights, activation, width in (
        ("uniform", "relu", 512),
        ("uniform", "relu", 10),
        ("laplace", "relu", 512),
        ("normal", "tanh", 1000),
    ):
        network = gmdist.Network(width=width, depth=3, weights=weights, activation=activation)
        ours = seconds_a_network(network, x, "cuda", 2)
        theirs = per_item(partial(batched_torch, network, x, device="cuda"), 2)
        ratios.append(theirs / ours)
        row(f"{weights}, {activation}, {width:,} × 3", duration(ours), duration(theirs), ratio(ratios[-1]))
    return ratios[0]


def against_the_cores():
    """The sampling matrix, as how many times quicker the card is. Returns the cells where it is slower."""
    header(f"Card against {default_threads()} cores", *(f"{width:,} × {depth}" for width, depth in SHAPES))
    slower = []
    for weights in laws.NAMES:
        for activation, inputs in (("relu", 1), ("tanh", 1), ("relu", 10), ("tanh", 100)):
            if (weights, activation, inputs) == ("normal", "relu", 1):
                continue  # the host draws these, whatever the device
            x = np.random.default_rng(0).standard_normal((inputs, 1 if inputs == 1 else 7))
            label, cells = f"{weights}, {activation}, {inputs}", []
            for width, depth in SHAPES:
                network = gmdist.Network(width=width, depth=depth, weights=weights, activation=activation)
                cores, card = (seconds_a_network(network, x, device, 0.08) for device in ("cpu", "cuda"))
                cells.append(ratio(cores / card))
                if card > cores:
                    slower.append(f"{label} at {width:,} × {depth}")
            row(label, *cells)
    return slower


def gpu():
    speed, slower = against_batched_torch(), against_the_cores()
    header(f"Target on {torch.cuda.get_device_name()}", "Measured", "Met")
    row(f"Uniform weights at 512 × 3: {TARGET}× batched torch", ratio(speed), "yes" if speed >= TARGET else "NO")
    row("No cell slower than the cores", "; ".join(slower) or "None is slower", "NO" if slower else "yes")

"""Sampling on a CUDA device."""

import numpy as np
import torch

import gmdist
from benchmarks.baselines import batched_torch
from benchmarks.timing import duration, header, per_item, ratio, row


def gpu():
    header(f"Work on {torch.cuda.get_device_name()}", "gmdist", "Batched torch", "Ratio")
    for weights, width in (("uniform", 512), ("uniform", 10), ("laplace", 512), ("normal", 1000)):
        network = gmdist.Network(
            width=width, depth=3, weights=weights, activation="tanh" if weights == "normal" else "relu"
        )
        ours = per_item(lambda n, network=network: gmdist.sample(network, n, device="cuda"), 2)
        theirs = per_item(lambda n, network=network: batched_torch(network, np.ones((1, 1)), n, "cuda"), 2)
        row(f"{weights}, {network.activation}, {width:,} × 3", duration(ours), duration(theirs), ratio(theirs / ours))

"""Kernels and gradients of finite ReLU networks, beside batched torch and neural-tangents' Monte Carlo.

The interpreter of neural-tangents is $NEURAL_TANGENTS_PYTHON. Without that variable, it is left out.
"""

import json
import math
import os
import subprocess
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import gmdist
from benchmarks.timing import duration, header, one_thread, per_item, ratio, row

FEATURES = 10
#: Weights, width, depth, inputs, and what is kept. The peer has normal weights only, and is timed at the first size.
CASES = [
    *((weights, 512, 3, 10, keep) for weights in ("normal", "uniform") for keep in ("kernel", "ntk")),
    ("normal", 512, 3, 10, "jacobian_norm"),
    *((weights, *size, "ntk") for size in ((12, 3, 4), (50, 50, 1)) for weights in ("normal", "uniform")),
]


@torch.inference_mode()
def batched(weights, sizes, x, keep, n, values):
    """With the backward pass written out, which is quicker than autograd and never forms a weight's gradient."""
    batch = math.ceil(n / math.ceil(n / max(1, values // max(sizes) ** 2)))
    matrices = [torch.empty(batch, width, fan_in) for fan_in, width in pairwise(sizes)]
    for _ in range(0, n, batch):
        for w in matrices:
            std = math.sqrt(2 / w.shape[2])
            w.normal_(0, std) if weights == "normal" else w.uniform_(-std * 3**0.5, std * 3**0.5)
        kept = torch_kept(matrices, x, keep)
    return kept


def torch_kept(matrices, x, keep):
    layers = [x.expand(len(matrices[0]), *x.shape)]
    for w in matrices[:-1]:
        layers.append((layers[-1] @ w.mT).relu_())
    outputs = layers[-1] @ matrices[-1].mT
    if keep == "kernel":
        return layers[-1] @ layers[-1].mT * (2 / layers[-1].shape[2])
    delta, ntk = torch.ones_like(outputs), 0
    for number, (w, h) in reversed(list(enumerate(zip(matrices, layers, strict=True)))):
        if keep == "ntk":
            ntk = ntk + (h @ h.mT) * (delta @ delta.mT) * (2 / h.shape[2])
        if number:
            delta = (delta @ w).mul_(h > 0)
    return ntk if keep == "ntk" else (delta @ matrices[0]).square().sum(2)


def peer_seconds(width, depth, x):
    if not (python := os.environ.get("NEURAL_TANGENTS_PYTHON")):
        return {}
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore", "JAX_PLATFORMS": "cpu"}
    request = json.dumps({"width": width, "depth": depth, "inputs": x.tolist()})
    command = [python, Path(__file__).with_name("keeping_peer.py")]
    answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, env=quiet, check=True)
    seconds = json.loads(answer.stdout)
    return {"kernel": seconds["nngp"], "ntk": seconds["ntk"]}


def keeping():
    all_inputs = np.random.default_rng(0).standard_normal((10, FEATURES))
    peer = peer_seconds(512, 3, all_inputs)
    header("Work", "Kept", "gmdist", "Keeping nothing", "Batched torch", "Ratio", "neural-tangents", "Ratio")
    for weights, width, depth, inputs, keep in CASES:
        x, network = all_inputs[:inputs], gmdist.Network(width=width, depth=depth, weights=weights)
        in_torch = partial(batched, weights, [FEATURES, *[width] * depth, 1], torch.tensor(x).float(), keep)
        with one_thread():
            ours, plain = (per_item(partial(gmdist.sample, network, inputs=x, keep=each)) for each in ([keep], []))
            at_once = min(per_item(partial(in_torch, values=values)) for values in (2**17, 2**20, 2**22))
        theirs = peer.get(keep) if (weights, width) == ("normal", 512) else None
        name = f"{weights}, {width} × {depth}, {inputs} input{'s' * (inputs > 1)}"
        beside_peer = (duration(theirs), ratio(theirs / ours)) if theirs else ("", "")
        row(name, f"`{keep}`", *map(duration, (ours, plain, at_once)), ratio(at_once / ours), *beside_peer)

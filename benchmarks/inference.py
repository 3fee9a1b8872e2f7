"""The NNGP beside neural-tangents, whose own interpreter is named by $NEURAL_TANGENTS_PYTHON."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gmdist
from benchmarks.timing import duration, header, ratio, row
from gmdist.inference.preprocessing import standardise_rows
from gmdist.network import activations

BY_QUADRATURE = ("tanh", "sigmoid", "silu", "elu", "softplus")


def measure(side, n, settings, *, fit=False, warm=None, standardise=True):
    data = gmdist.load_dataset("mnist")
    scale = standardise_rows if standardise else lambda x: x / 255
    names = ("depth", "activation", "weight_variance", "bias_variance")
    case = dict(zip(names, settings, strict=True)) | {"fit": fit, "warm": warm}
    python = sys.executable if side == "ours" else os.environ["NEURAL_TANGENTS_PYTHON"]
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file, x=scale(data.x_train[:n]), y=data.y_train[:n], test=scale(data.x_test), labels=data.y_test)
        file.flush()
        command = [python, Path(__file__).with_name("one_inference.py"), side, json.dumps(case), file.name]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def kernels():
    header("Work, in CPU time", "gmdist", "neural-tangents", "Ratio", "Peak memory, GB", "An entry, or the accuracy")
    for name, n, settings, options in (
        ("ReLU kernel, depth 20", 4000, (20, "relu", 1.45, 0.28), {}),
        ("ReLU kernel, depth 3", 4000, (3, "relu", 1.45, 0.28), {}),
        ("ReLU kernel, depth 20, unequal norms", 4000, (20, "relu", 1.45, 0.28), {"standardise": False}),
        ("tanh kernel, depth 1", 4000, (1, "tanh", 1.96, 0.62), {"warm": 500}),
        ("tanh kernel, depth 3, unequal norms", 1000, (3, "tanh", 1.96, 0.62), {"warm": 200, "standardise": False}),
        ("Fit and predict 10,000, depth 7", 10_000, (7, "relu", 0.61, 0.07), {"fit": True}),
    ):
        ours, theirs = (measure(side, n, settings, **options) for side in ("ours", "theirs"))
        row(
            f"{name}, {n:,} images",
            duration(ours["cpu"]),
            duration(theirs["cpu"]),
            ratio(theirs["cpu"] / ours["cpu"]),
            f"{ours['memory'] / 1e9:.1f} and {theirs['memory'] / 1e9:.1f}",
            f"{ours['check']:.6g} and {theirs['check']:.6g}",
        )


def kernel_by_activation():
    """Wall time on every core, once both sides are compiled. The peer's quadrature must fit in memory."""
    sizes = {name: (37, 301 if name in BY_QUADRATURE else 3001) for name in activations.NAMES}

    def times(side, python):
        command = [python, Path(__file__).with_name("one_kernel_each.py"), side, json.dumps(sizes)]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    peer = os.environ.get("NEURAL_TANGENTS_PYTHON")
    ours, theirs = times("ours", sys.executable), times("theirs", peer) if peer else {}
    header("Kernel at depth 5", "37 points, again", "3,001 points, or 301 by quadrature", "41 points, once")
    for name, own in ours.items():
        ratios = [f"; {ratio(b / a)}" for a, b in zip(own, theirs[name], strict=True)] if peer else [""] * len(own)
        row(name, *(duration(took) + text for took, text in zip(own, ratios, strict=True)))


def mnist_50k():
    result = measure("ours", 50_000, (1, "relu", 0.10, 0.48), fit=True, warm=100)
    header("Work", "Wall time", "Peak memory", "Test accuracy")
    row("The first 50,000 MNIST images", duration(result["wall"]), f"{result['memory'] / 1e9:.1f} GB", result["check"])


def accuracies():
    """The NNGP at the settings that arXiv:1711.00165 chose, on the first n training images."""
    header("Data", "Depth, activation, variances", "Test images", "Accuracy")
    for name, n, settings in (
        ("mnist", 1000, (20, "relu", 1.45, 0.28)),
        ("mnist", 1000, (20, "tanh", 1.96, 0.62)),
        ("mnist", 10_000, (7, "relu", 0.61, 0.07)),
        ("mnist", 10_000, (2, "tanh", 1.62, 0.28)),
        ("cifar10", 1000, (7, "relu", 1.28, 0)),
        ("cifar10", 1000, (50, "tanh", 2.97, 0.97)),
    ):
        data = gmdist.load_dataset(name)
        model = gmdist.NNGPClassifier(*settings, noise=1e-10)
        model.fit(standardise_rows(data.x_train[:n]), data.y_train[:n])
        row(f"{name}, {n:,}", settings, len(data.y_test), model.score(standardise_rows(data.x_test), data.y_test))

"""The specs, in order, from which each release wrote the stores in reference/stores-VERSION.tar.xz."""

import math

CODE = """
from torch import nn

def model(width):
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1))

def bent(z):
    return z.tanh() + 0.1 * z
"""
_GROWN = {"samples": 40, "seed": 5, "network": {"depth": 2, "weights": "uniform", "activation": "tanh"}}
SPECS = {
    "grown": [_GROWN | {"grid": {"width": [4, 16]}}, _GROWN | {"grid": {"width": [4, 16, 2]}}],
    "layers": [
        {"samples": 40, "inputs": [[1, 0], [1, 1]], "by_layer": True, "network": {"widths": [3, 2], "init": "pytorch"}}
    ],
    "activation": [{"samples": 40, "network": {"widths": [3], "activation": "released_code:bent"}}],
    "model": [{"samples": 20, "model": "released_code:model", "inputs": [[1.0, -2.0]], "grid": {"width": [3]}}],
    "inference": [
        {
            "samples": 2,
            "inference": {"data": "digits", "validation_size": 1100, "test_size": 600},
            "network": {"depth": 1},
            "grid": {"width": [math.inf]},
        }
    ],
}

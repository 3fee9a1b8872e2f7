"""Networks of layers, beside a loop over torch modules and beside batched torch. The weights are normal."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gmdist
from benchmarks.timing import duration, header, one_thread, per_item, ratio, row


class ResidualMlp:
    def __init__(self, width, blocks, inputs):
        self.name = f"Residual MLP, width {width:,}, {blocks} blocks, {inputs} input{'s' * (inputs > 1)}"
        self.width, self.blocks, self.shape, self.batch_values = width, blocks, (inputs, 10), width**2
        block = {"layer": "residual", "repeat": blocks, "branch": ["relu", "dense"], "branch_scale": 0.5}
        self.layers = ["dense", block, "relu", "dense"]

    def modules(self):
        sizes = [10, *[self.width] * (self.blocks + 1), 1]
        return [nn.Linear(a, b, bias=False) for a, b in pairwise(sizes)]

    def one(self, modules, x):
        h = modules[0](x)
        for module in modules[1:-1]:
            h = h.add(module(h.relu()), alpha=0.5)
        return modules[-1](h.relu())

    def many(self, weights, x):
        return self.one([lambda h, w=w: h @ w.mT for w in weights], x)


class ConvNet:
    def __init__(self, width, side, inputs):
        self.name = f"3 convs, {width} channels, {inputs} image{'s' * (inputs > 1)} of {side} × {side}"
        self.width, self.shape = width, (inputs, 3, side, side)
        self.batch_values = max(9 * width**2, inputs * width * side**2)
        self.layers = [*["conv", "relu"] * 3, "global_avg_pool", "dense"]

    def modules(self):
        convs = [nn.Conv2d(channels, self.width, 3, padding=1, bias=False) for channels in (3, self.width, self.width)]
        return [*convs, nn.Linear(self.width, 1, bias=False)]

    def one(self, modules, x):
        for module in modules[:-1]:
            x = module(x).relu_()
        return modules[-1](x.mean((2, 3)))

    def many(self, weights, x):
        """Each network is a group of one convolution."""
        networks = len(weights[0])
        for number, w in enumerate(weights[:-1]):
            x = functional.conv2d(x, w.flatten(0, 1), padding=1, groups=networks if number else 1).relu_()
        return (x.mean((2, 3)).unflatten(1, (networks, -1)) * weights[-1][:, 0]).sum(2)


class Transformer:
    def __init__(self, width, heads, tokens, inputs):
        self.name = f"2 attention blocks, width {width}, {heads} heads, {inputs} × {tokens} tokens"
        self.width, self.heads, self.shape = width, heads, (inputs, 5, tokens)
        self.batch_values = max(width**2, inputs * tokens * max(width, heads * tokens))
        block = {"layer": "residual", "repeat": 2, "branch": ["layer_norm", {"layer": "attention", "heads": heads}]}
        self.layers = ["dense", block, "global_avg_pool", "dense"]

    def modules(self):
        sizes = [5, *[self.width] * 9, 1]
        return [nn.Linear(a, b, bias=False) for a, b in pairwise(sizes)]

    def one(self, modules, x):
        h = modules[0](x.mT)
        for *projections, mixer in (modules[1:5], modules[5:9]):
            normed = functional.layer_norm(h, (self.width,))
            parts = [each(normed).flatten(0, -3).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projections]
            h = h + mixer(functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(h.shape))
        return modules[-1](h.mean(-2, keepdim=True))

    def many(self, weights, x):
        def applied(w, h):
            return (h.flatten(-3, -2) @ w.mT).unflatten(1, h.shape[-3:-1])

        return self.one([lambda h, w=w: applied(w, h) for w in weights], x)


def redraw(weight, fan_in):
    return weight.normal_(0, math.sqrt(2 / fan_in))


@torch.inference_mode()
def loop(case, x, n, *, rebuild):
    """One network at a time. Its modules are built afresh, or built once and redrawn."""
    modules = case.modules()
    for _ in range(n):
        modules = case.modules() if rebuild else modules
        for module in modules:
            redraw(module.weight, module.weight[0].numel())
        case.one(modules, x)


@torch.inference_mode()
def batched(case, x, n, values):
    batch = math.ceil(n / math.ceil(n / max(1, values // case.batch_values)))
    weights = [torch.empty(batch, *module.weight.shape) for module in case.modules()]
    for _ in range(0, n, batch):
        case.many([redraw(w, w[0, 0].numel()) for w in weights], x)


CASES = [
    ResidualMlp(1000, 4, 1),
    ResidualMlp(1000, 4, 4),
    ResidualMlp(16, 8, 1),
    ResidualMlp(16, 8, 4),
    ConvNet(8, 8, 1),
    ConvNet(16, 8, 1),
    ConvNet(6, 7, 3),
    ConvNet(32, 32, 1),
    ConvNet(64, 32, 4),
    ConvNet(100, 5, 1),
    Transformer(8, 2, 4, 1),
    Transformer(16, 4, 8, 1),
    Transformer(12, 3, 10, 3),
    Transformer(256, 8, 16, 1),
    Transformer(64, 4, 128, 1),
]


def layers():
    header("Work", "gmdist", "Module loop", "Rebuilt each time", "Batched torch", "Ratio to the loop", "To batched")
    for case in CASES:
        x = np.random.default_rng(0).standard_normal(case.shape)
        network, tensor = gmdist.Network(width=case.width, layers=case.layers), torch.tensor(x, dtype=torch.float32)
        with one_thread():
            ours = per_item(lambda n: gmdist.sample(network, n, inputs=x))  # noqa: B023
            redrawn, rebuilt = (per_item(lambda n: loop(case, tensor, n, rebuild=each)) for each in (False, True))  # noqa: B023
            at_once = min(per_item(lambda n: batched(case, tensor, n, values)) for values in (2**17, 2**20))  # noqa: B023
        times = map(duration, (ours, redrawn, rebuilt, at_once))
        row(case.name, *times, ratio(redrawn / ours), ratio(at_once / ours))

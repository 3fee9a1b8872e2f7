"""The reference for what `keep` keeps: literal networks with real weights, and autograd."""

import math

import numpy as np
import torch
from torch.nn import functional

from tests.literal_layers import Literal

ACTIVATIONS = {
    "relu": torch.relu,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "sign": torch.sign,
    "linear": lambda z: z,
}


class Differentiable(Literal):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        #: Each tensor of parameters, with the variance of its entries.
        self.leaves = []

    def parameters(self, table, width, fan_in):
        own = self.defaults | table
        w, b = (each.requires_grad_() for each in super().parameters(table, width, fan_in))
        bias_variance = own["bias_variance"] / (fan_in if own.get("bias_scaling") == "fan_in" else 1)
        self.leaves += [(w, own["weight_variance"] / fan_in), (b, bias_variance)]
        return w, b

    def through(self, tables, h):
        for table in tables:
            table = {"layer": table} if isinstance(table, str) else table
            if table["layer"] in ACTIVATIONS:
                # Sums that cancel exactly do not in floating point.
                h = ACTIVATIONS[table["layer"]](h - h.detach() * (h.abs() < 1e-14))
            else:
                h = getattr(self, table["layer"])(table, h)
        return h

    def dense(self, table, h):
        self.read_last = h
        return super().dense(table, h)

    def conv(self, table, h):
        size, stride, padding = table.get("size", 3), table.get("stride", 1), table.get("padding", "same")
        for axis in range(3, h.ndim) if padding != "valid" else ():
            length = h.shape[axis]
            total = max((math.ceil(length / stride) - 1) * stride + size - length, 0)
            places = torch.arange(-(total // 2), length + total - total // 2)
            is_read = (places >= 0) & (places < length) | (padding == "circular")
            h = (h.index_select(axis, places % length).movedim(axis, -1) * is_read).movedim(-1, axis)
        w, b = self.parameters(table, table["width"], h.shape[2] * size ** (h.ndim - 3))
        convolve = functional.conv1d if h.ndim == 4 else functional.conv2d
        return torch.vmap(convolve)(h, w.unflatten(2, (-1, *[size] * (h.ndim - 3))), b, stride=stride)


def literal_kept(tables, n, inputs, seed=0, **defaults):
    """`output`, `ntk` and `jacobian_norm`, and `kernel` if the last layer is dense."""
    x = torch.tensor(np.asarray(inputs, float))
    x = x.expand(n, *x.shape).clone().requires_grad_()
    literal = Differentiable(n, seed, defaults)
    y = literal.through(tables, x).flatten(2)
    leaves, variances = zip(*literal.leaves, strict=True)
    ntk, norms = 0, torch.zeros(y.shape[:2], dtype=y.dtype)
    for unit in range(y.shape[2]):
        rows = []
        for i in range(y.shape[1]):  # the networks share nothing, so the gradient of their sum is each one's own
            of_x, *others = torch.autograd.grad(y[:, i, unit].sum(), [x, *leaves], retain_graph=True)
            rows.append(torch.cat([g.flatten(1) * v**0.5 for g, v in zip(others, variances, strict=True)], 1))
            norms[:, i] += of_x.flatten(1).square().sum(1)
        ntk = ntk + torch.stack(rows, 1) @ torch.stack(rows, 1).mT
    kept = {"output": y, "ntk": ntk / y.shape[2], "jacobian_norm": norms / y.shape[2]}
    if not isinstance(tables[-1], str) and tables[-1]["layer"] == "dense":
        kept["kernel"] = variances[-2] * literal.read_last @ literal.read_last.mT + variances[-1]
    return {name: values.detach().numpy() for name, values in kept.items()}

"""The reference for networks of layers: torch's own layers in float64, with real weights, from a list of tables."""

import math

import numpy as np
import torch
from torch.nn import functional

from tests.literal import ACTIVATIONS, draw_law

DEFAULTS = {"weights": "normal", "biases": "normal", "weight_variance": 2.0, "bias_variance": 0.0}


class Literal:
    """Tensors are (network, input, channel, *positions). `vmap` gives each network to torch's layer alone."""

    def __init__(self, n, seed, defaults):
        self.n, self.rng, self.defaults = n, np.random.default_rng(seed), DEFAULTS | defaults

    def parameters(self, table, width, fan_in):
        own = self.defaults | table
        bias_variance = own["bias_variance"] / (fan_in if own.get("bias_scaling") == "fan_in" else 1)
        w = draw_law(self.rng, own["weights"], (self.n, width, fan_in)) * math.sqrt(own["weight_variance"] / fan_in)
        b = draw_law(self.rng, own["biases"], (self.n, width)) * math.sqrt(bias_variance)
        return torch.tensor(w), torch.tensor(b)

    def through(self, tables, h):
        for table in tables:
            table = {"layer": table} if isinstance(table, str) else table
            name = table["layer"]
            if name in ACTIVATIONS:
                # Sums that cancel exactly do not in floating point.
                h = torch.from_numpy(ACTIVATIONS[name](h.masked_fill(h.abs() < 1e-14, 0).numpy()))
            else:
                h = getattr(self, name)(table, h)
        return h

    def dense(self, table, h):
        w, b = self.parameters(table, table["width"], h.shape[2])
        return torch.vmap(functional.linear)(h.movedim(2, -1), w, b).movedim(-1, 2)

    def conv(self, table, h):
        size, stride, padding = table.get("size", 3), table.get("stride", 1), table.get("padding", "same")
        axes = h.ndim - 3
        if padding != "valid":
            totals = [max((-(-length // stride) - 1) * stride + size - length, 0) for length in h.shape[3:]]
            totals = [size // 2 * 2] * axes if padding == "centred" else totals
            margins = [(0, 0)] * 3 + [(total // 2, total - total // 2) for total in totals]
            h = torch.from_numpy(np.pad(h.numpy(), margins, "wrap" if padding == "circular" else "constant"))
        w, b = self.parameters(table, table["width"], h.shape[2] * size**axes)
        convolve = functional.conv1d if axes == 1 else functional.conv2d
        return torch.vmap(convolve)(h, w.unflatten(2, (-1, *[size] * axes)), b, stride=stride)

    def avg_pool(self, table, h):
        pool = functional.avg_pool1d if h.ndim == 4 else functional.avg_pool2d
        return pool(h.flatten(0, 1), table["size"]).unflatten(0, h.shape[:2])

    def global_avg_pool(self, table, h):
        return h.mean(tuple(range(3, h.ndim)))

    def flatten(self, table, h):
        return h.flatten(2)

    def layer_norm(self, table, h):
        return functional.layer_norm(h.movedim(2, -1), h.shape[2:3], eps=table.get("eps", 1e-12)).movedim(-1, 2)

    def residual(self, table, h):
        for _ in range(table.get("repeat", 1)):
            skip, branch = self.through(table.get("skip", []), h), self.through(table["branch"], h)
            h = table.get("skip_scale", 1) * skip + table.get("branch_scale", 1) * branch
        return h

    def attention(self, table, h):
        heads, is_tied = table.get("heads", 1), table.get("scaling") == "1/d"
        d = table.get("head_width", table["width"] // heads)

        def projected():
            own = table | {"width": heads * d, "weight_variance": 1, "bias_variance": 0}
            return self.dense(own, h).flatten(3).unflatten(2, (heads, d)).mT

        query, value = projected(), projected()
        scale = table.get("score_scale", 1) / (d if is_tied else math.sqrt(d))
        mixed = functional.scaled_dot_product_attention(query, query if is_tied else projected(), value, scale=scale)
        return self.dense(table, mixed.mT.reshape(*h.shape[:2], heads * d, *h.shape[3:]))


def literal_layers(tables, n, inputs, seed=0, **defaults):
    """Outputs over (network, input, unit)."""
    x = torch.tensor(np.asarray(inputs, float))
    return Literal(n, seed, defaults).through(tables, x.expand(n, *x.shape)).flatten(2).numpy()

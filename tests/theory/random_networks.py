"""Random architectures whose kernels have rules, with every kind of layer and every option."""

import math

import numpy as np

from gmdist import Network

KINKED = ("relu", "relu", "leaky_relu(0.2)", "abs")
ODD = ("erf", "sin", "linear")


class Builder:
    """Each method returns tables, and moves `width` and `positions` on to the shape that they give."""

    def __init__(self, rng, shape):
        self.rng, (self.width, *self.positions) = rng, shape

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self, method, *arguments):
        return method(*arguments) if self.rng.random() < 0.3 else []

    def table(self, kind, width=None, **fields):
        self.width = width or self.pick(4, 6, 10)
        variances = {"weight_variance": self.pick(0.7, 1.0, 2.0), "bias_variance": self.pick(0.0, 0.05, 0.3)}
        return [{"layer": kind, "width": self.width, **variances, **fields}]

    def conv(self, width=None, stride=None):
        """A given stride fixes the shape that it gives."""
        size = self.pick(1, 2, 3, 3, 3, 4, 5, 8)
        may_shrink = stride is None and size <= min(self.positions)
        padding = self.pick("same", "same", "circular", *["valid"] * may_shrink)
        stride = stride or self.pick(1, 1, 1, 2, 3)
        lost = size - 1 if padding == "valid" else 0
        self.positions = [math.ceil((length - lost) / stride) for length in self.positions]
        return self.table("conv", width, size=size, stride=stride, padding=padding)

    def weighted(self, width=None, keeps_shape=False):
        kind = self.pick("conv", "conv", "conv", "conv", "dense", "attention") if self.positions else "dense"
        if kind == "conv":
            return self.conv(width, 1 if keeps_shape else None)
        if kind == "dense":
            return self.table("dense", width)
        heads = self.pick({}, {"heads": 2}, {"heads": 3, "head_width": 5})
        return self.table("attention", width, scaling="1/d", score_scale=self.pick(0.5, 1.0, 2.0), **heads)

    def pool(self):
        size = self.pick(1, 2, 2, 3)
        if size > min(self.positions, default=0):
            return []
        self.positions = [length // size for length in self.positions]
        return [{"layer": "avg_pool", "size": size}]

    def norm(self):
        return [self.pick("layer_norm", {"layer": "layer_norm", "eps": 0.1})]

    def activation(self):
        name = self.pick(*KINKED, *ODD, "gelu")
        return [*self.maybe(self.norm), name, *(self.maybe(self.norm) if name in ODD else [])]

    def residual(self, nesting, keeps_shape):
        width, positions = self.width, self.positions
        scales = {"skip_scale": self.pick(1.0, 1.0, 0.6), "branch_scale": self.pick(1.0, 0.5, "1/sqrt(repeat)")}
        branch = self.blocks(self.pick(0, 1), nesting + 1, keeps_shape=True) + self.activation()
        if keeps_shape or not positions or self.rng.random() < 0.5:
            branch += self.weighted(width, keeps_shape=True)
            branch += self.maybe(self.residual, nesting + 1, True) if nesting == 0 else []
            return [{"layer": "residual", "branch": branch, "repeat": self.pick(1, 1, 2), **scales}]
        if self.rng.random() < 0.3:  # both paths pool, and the skip has no weights
            branch += self.weighted(width, keeps_shape=True)
            skip = self.pool()
            return [{"layer": "residual", "branch": branch + skip, "skip": skip, **scales}]
        stride = self.pick(1, 2)
        branch += self.conv(stride=stride)
        self.positions = positions
        return [{"layer": "residual", "branch": branch, "skip": self.conv(self.width, stride), **scales}]

    def blocks(self, count, nesting=0, keeps_shape=False):
        """From centred Gaussian values to centred Gaussian values."""
        tables = []
        for _ in range(count):
            if nesting < 2 and self.rng.random() < 0.35:
                tables += self.residual(nesting, keeps_shape)
                continue
            for part in (self.activation, lambda: self.weighted(keeps_shape=keeps_shape)):
                tables += [] if keeps_shape else self.maybe(self.pool)
                tables += part()
        return tables

    def ending(self):
        merge = self.pick("global_avg_pool", "global_avg_pool", "flatten", "flatten", None)
        if merge is None:
            return self.activation() + (self.maybe(self.conv) if self.positions else [])
        before = self.activation() if self.rng.random() < 0.8 else []
        merge, self.positions = merge if self.positions else "flatten", []
        hidden = self.maybe(lambda: self.weighted() + self.blocks(self.pick(0, 1)) + self.activation())
        return [*before, merge, *hidden, *self.table("dense", self.pick(1, 3))]


def random_network(seed):
    """A network with finite widths, and the shape of its input."""
    rng = np.random.default_rng(seed)
    axes = rng.choice(3, p=[0.1, 0.3, 0.6])
    shape = (int(rng.integers(2, 5)), *rng.integers(1, 20 if axes == 1 else 9, axes).tolist())
    build = Builder(rng, shape)
    tables = build.maybe(build.pool) + build.weighted() + build.blocks(build.pick(0, 1, 2, 3)) + build.ending()
    return Network(layers=tables), shape

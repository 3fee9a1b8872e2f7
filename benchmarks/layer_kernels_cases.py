"""The networks and inputs whose kernels are timed. Both sides are built from these same tables."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import gmdist
from gmdist.inference.preprocessing import standardise_rows

#: The most inputs on either side of a kernel.
MOST_INPUTS = 4000


@dataclass(frozen=True)
class Case:
    title: str
    layers: list
    #: A data set's name, or None for standard normal numbers.
    data: str | None
    shape: tuple
    #: The peer is tried on b × b inputs for each b in turn, while that makes it faster.
    batches: tuple
    #: How closely the two sides must agree in float64. The peer's NTK is only that good where ReLU's inputs are equal.
    tolerance: float = 1e-6
    #: The number of inputs, if the title states it. Their kernel is symmetric; the peer computes both halves.
    inputs: int | None = None

    def two_sets(self):
        n = 2 * MOST_INPUTS
        rows = _images(self.data) if self.data else np.random.default_rng(0).standard_normal((n, *self.shape))
        return rows.reshape(2, -1, *self.shape)


@cache
def _images(name):
    return standardise_rows(gmdist.load_dataset(name).x_train[: 2 * MOST_INPUTS]).astype(float)


def dense(weight_variance=2.0, bias_variance=0.05):
    return {"layer": "dense", "weight_variance": weight_variance, "bias_variance": bias_variance}


def conv(size=3, stride=1, padding="same", bias_variance=0.05):
    return dense(2.0, bias_variance) | {"layer": "conv", "size": size, "stride": stride, "padding": padding}


def convs(count, activation="relu", **options):
    return [conv(**options), {"layer": activation}] * count


def residual(*branch):
    return {"layer": "residual", "branch": list(branch)}


RELU, GELU, NORM = ({"layer": name} for name in ("relu", "gelu", "layer_norm"))
POOL = {"layer": "avg_pool", "size": 2}
POOLED = [{"layer": "global_avg_pool"}, dense()]
FLATTENED = [{"layer": "flatten"}, dense()]
ATTENTION = dense(1.0) | {"layer": "attention", "scaling": "1/d", "score_scale": 1.0}


def myrtle(*counts):
    """From arXiv:2003.02237."""
    first, second, third = (convs(count, bias_variance=0.0) for count in counts)
    return [*first, POOL, *second, POOL, *third, {"layer": "global_avg_pool"}, dense(2.0, 0.0)]


CIFAR, MNIST = ("cifar10", (3, 32, 32)), ("mnist", (1, 28, 28))
_RESNET = [conv(), *[residual(RELU, conv(), RELU, conv())] * 2, RELU, *POOLED]
_BLOCK = [residual(NORM, ATTENTION), residual(NORM, dense(), GELU, dense(1.0))]
_TRANSFORMER = [dense(1.0), *_BLOCK * 2, NORM, *POOLED]
_DENSE = [*[dense(1.45, 0.28), RELU] * 20, dense(1.45, 0.28)]

TUNED = {
    "myrtle5": Case("Myrtle-5", myrtle(2, 1, 1), *CIFAR, (2, 4, 8)),
    "myrtle10": Case("Myrtle-10", myrtle(3, 3, 3), *CIFAR, (2, 4, 8)),
    "pool": Case("8 convs, global pool", [*convs(8), *POOLED], *CIFAR, (2, 4, 8)),
    "residual": Case("Residual, 5 convs, global pool", _RESNET, *CIFAR, (2, 4, 8)),
    "flatten": Case("8 convs, flatten", [*convs(8), *FLATTENED], *CIFAR, (8, 16, 32, 64)),
    "dense": Case("Dense, depth 20, 4,000 images", _DENSE, "mnist", (784,), (125, 250, 500, 1000, 2000), inputs=4000),
    "attention": Case("Two attention blocks, 32 tokens", _TRANSFORMER, None, (16, 32), (8, 16, 32, 64)),
}

_STRIDED = [*convs(1), *convs(2, stride=2), *convs(1, padding="valid"), *POOLED]
_LENET = [*convs(1, size=5, padding="valid"), POOL, *convs(1, size=5, padding="valid"), POOL, *FLATTENED]
_HIDDEN = [*convs(2), {"layer": "global_avg_pool"}, dense(), RELU, dense()]
_SMALL = (None, (3, 16, 16))

UNTUNED = {
    "unequal": Case("Dense, depth 20, unequal norms", _DENSE, None, (784,), (125, 250, 500, 1000, 2000)),
    "mnist": Case("Myrtle-5, 28 × 28", myrtle(2, 1, 1), *MNIST, (2, 4, 8)),
    "five": Case("Two 5 × 5 valid convs with pools, 28 × 28", _LENET, *MNIST, (2, 4, 8, 16)),
    "strides": Case("4 convs, two of stride 2, 28 × 28", _STRIDED, *MNIST, (2, 4, 8)),
    "1d": Case("4 convs of 5 taps on 100 positions", [*convs(4, size=5), *POOLED], None, (4, 100), (4, 8, 16, 32)),
    "circular": Case("3 circular convs, 16 × 16", [*convs(3, padding="circular"), *POOLED], *_SMALL, (4, 8, 16)),
    "gelu": Case("3 convs with gelu, 16 × 16", [*convs(3, "gelu"), *POOLED], *_SMALL, (4, 8, 16)),
    # The peer has no formula for tanh. Its quadrature takes 625 points for each entry, and is rough.
    "tanh": Case("3 convs with tanh, 8 × 8", [*convs(3, "tanh"), *POOLED], None, (3, 8, 8), (1, 2, 4), 0.03),
    "tanh_flatten": Case("3 convs with tanh, flatten", [*convs(3, "tanh"), *FLATTENED], *CIFAR, (2, 4, 8), 0.03),
    "hidden": Case("2 convs, global pool, a hidden dense layer, 16 × 16", _HIDDEN, *_SMALL, (4, 8, 16)),
}

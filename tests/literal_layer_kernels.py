"""The reference for the kernels of networks of layers: each rule, written on the whole matrix over positions.

For inputs x and x′, K(p, q) is the covariance of a channel at position p of x with that channel at position q of x′.
T(p, q) is the same entry of the NTK. Here all the inputs are stacked, so both are arrays over (x, x′, p, q), with the
positions numbered row by row. Nothing is shared with the package but the records that describe a network.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from tests.literal_kernels import gaussian_product


@dataclass(frozen=True)
class State:
    nngp: np.ndarray
    ntk: np.ndarray
    positions: tuple
    channels: float
    #: Whether weights have acted yet. From then on the channels are taken to be infinitely many, whatever their number.
    is_wide: bool = True

    @property
    def own(self):
        """K of each input with itself, over (x, p, q)."""
        return np.einsum("iipq->ipq", self.nngp)

    @property
    def variances(self):
        """Over (x, p)."""
        return np.einsum("ipp->ip", self.own)

    def mapped(self, linear, **changes):
        """After a linear map without parameters, which does the same to both kernels."""
        return replace(self, nngp=linear(self.nngp), ntk=linear(self.ntk), **changes)

    def value(self, kind):
        """Over (x, x′): the mean of the entries (p, p)."""
        return mean_at_equal_positions(getattr(self, kind))[:, :, 0, 0]


def mean_at_equal_positions(k):
    return np.einsum("ijpp->ijp", k).mean(2)[:, :, None, None]


def on_both_sides(matrix):
    return lambda k: matrix @ k @ matrix.T


def over_all_axes(matrices):
    """One matrix for each axis of positions, as one matrix over all the positions."""
    return matrices[0] if len(matrices) == 1 else np.kron(*matrices)


def taps_along(length, size, stride, padding):
    """For each tap, the matrix of 0 and 1 that picks the position which each output reads."""
    count = (length - size) // stride + 1 if padding == "valid" else math.ceil(length / stride)
    before = 0 if padding == "valid" else max((count - 1) * stride + size - length, 0) // 2
    if padding == "centred":
        count, before = (length + size // 2 * 2 - size) // stride + 1, size // 2
    taps = np.zeros((size, count, length))
    for tap, output in itertools.product(range(size), range(count)):
        source = stride * output + tap - before
        if padding == "circular" or 0 <= source < length:
            taps[tap, output, source % length] = 1
    return taps


# Each function below gives E φ(u)φ(v) and E φ′(u)φ′(v), for centred Gaussians with variances a, b and covariance c.


def angle(a, b, c):
    """Between u and v. Rounding leaves equal inputs 1e-8 apart, which a deep NTK would show, so that counts as 0."""
    scale = np.sqrt(a) * np.sqrt(b)
    cosine = np.divide(c, scale, out=np.zeros_like(c), where=scale > 0)
    return np.arccos(np.where(np.abs(cosine) > 1 - 1e-15, np.sign(cosine), cosine))


def two_slopes(left, right):
    """φ(z) is left · z below 0 and right · z above. The arc-cosine kernels are from Cho and Saul (NIPS 2009)."""

    def rule(a, b, c):
        theta, scale = angle(a, b, c), np.sqrt(a) * np.sqrt(b)
        relu = scale * (np.sin(theta) + (np.pi - theta) * np.cos(theta)) / (2 * np.pi)
        step = (np.pi - theta) / (2 * np.pi)
        return (right - left) ** 2 * relu + left * right * c, (right - left) ** 2 * step + left * right

    return rule


def erf(a, b, c):
    spread = (1 + 2 * a) * (1 + 2 * b)
    return 2 / np.pi * np.arcsin(2 * c / np.sqrt(spread)), 4 / np.pi / np.sqrt(spread - 4 * c * c)


def sin(a, b, c):
    return np.exp(-(a + b) / 2) * np.sinh(c), np.exp(-(a + b) / 2) * np.cosh(c)


def gelu(a, b, c):
    """The slope's product is the derivative in c (Price's theorem), taken by a complex step."""

    def product(c):
        root = np.sqrt((1 + a) * (1 + b) - c * c)
        smooth = (c * c + a * b * root**2) / ((1 + a) * (1 + b) * root)
        return c / 4 + (smooth + c * np.arctan(c / root)) / (2 * np.pi)

    return product(c), product(c + 1e-30j).imag / 1e-30


def smooth(function, slope):
    """The trapezoid rule, whose error falls exponentially for an analytic φ once the step is under φ's own scale."""

    def entry(a, b, c):
        step = 0.25 / max(a, b, 0.25) ** 0.5
        g = np.arange(-int(7.5 / step), int(7.5 / step) + 1) * step
        weights = step * np.exp(-g * g / 2) / math.sqrt(2 * math.pi)
        along = c / a**0.5 if a else 0.0
        u, v = a**0.5 * g, along * g[:, None] + max(b - along**2, 0) ** 0.5 * g
        return tuple((weights * f(u)) @ f(v) @ weights for f in (function, slope))

    return np.vectorize(entry)


def kinked(function, slope):
    """Slow, but right for a kink at 0."""
    return np.vectorize(
        lambda a, b, c: tuple(gaussian_product(f, np.array([[a, c], [c, b]])) for f in (function, slope))
    )


RULES = {
    "relu": two_slopes(0, 1),
    "linear": two_slopes(1, 1),
    "abs": two_slopes(-1, 1),
    "leaky_relu(0.2)": two_slopes(0.2, 1),
    "leaky_relu(0.25)": two_slopes(0.25, 1),
    # No gradient passes a jump.
    "step": lambda a, b, c: ((np.pi - angle(a, b, c)) / (2 * np.pi) * (a * b > 0), 0.0),
    "sign": lambda a, b, c: (1 - 2 * angle(a, b, c) / np.pi, 0.0),
    "square": lambda a, b, c: (a * b + 2 * c * c, 4 * c),
    "erf": erf,
    "sin": sin,
    "gelu": gelu,
    "tanh": smooth(np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sigmoid": smooth(special.expit, lambda z: special.expit(z) * special.expit(-z)),
    "silu": smooth(lambda z: z * special.expit(z), lambda z: special.expit(z) * (1 + z * special.expit(-z))),
    "softplus": smooth(lambda z: np.logaddexp(z, 0), special.expit),
    "elu": kinked(lambda z: np.maximum(z, 0) + np.expm1(np.minimum(z, 0)), lambda z: np.exp(np.minimum(z, 0))),
}


class Rules:
    """One method for each kind of layer, from the state before it to the state after it."""

    def __init__(self, parameterization="ntk", activations=RULES):
        self.standard, self.activations = parameterization == "standard", activations

    def through(self, layers, state):
        for layer in layers:
            state = getattr(self, layer.kind)(layer, state)
        return state

    def affine(self, state, fan_in, width, weight_variance, bias_variance):
        """`bias_variance` is None for a map that has no bias parameter."""
        nngp = weight_variance * state.nngp + (bias_variance or 0)
        from_its_own = fan_in * state.nngp + (bias_variance is not None) if self.standard else nngp
        return State(nngp, from_its_own + weight_variance * state.ntk, state.positions, width)

    def weighted(self, layer, state, fan_in):
        bias_variance = layer.bias_variance
        if layer.bias_scaling == "fan_in":
            bias_variance = 0.0 if state.is_wide else bias_variance / fan_in
        return self.affine(state, fan_in, layer.width, layer.weight_variance, bias_variance)

    def dense(self, layer, state):
        return self.weighted(layer, state, state.channels)

    def conv(self, layer, state):
        axes = [taps_along(length, layer.size, layer.stride, layer.padding) for length in state.positions]
        taps = [on_both_sides(over_all_axes(each)) for each in itertools.product(*axes)]
        positions = tuple(each.shape[1] for each in axes)
        windows = state.mapped(lambda k: sum(tap(k) for tap in taps) / len(taps), positions=positions)
        return self.weighted(layer, windows, state.channels * len(taps))

    def activation(self, layer, state):
        a, b = state.variances[:, None, :, None], state.variances[None, :, None, :]
        product, slopes = self.activations[layer.function](a, b, state.nngp)
        return replace(state, nngp=product, ntk=slopes * state.ntk)

    def avg_pool(self, layer, state):
        axes = [taps_along(length, layer.size, layer.size, "valid").mean(0) for length in state.positions]
        return state.mapped(on_both_sides(over_all_axes(axes)), positions=tuple(map(len, axes)))

    def global_avg_pool(self, layer, state):
        return state.mapped(lambda k: k.mean((2, 3), keepdims=True), positions=())

    def flatten(self, layer, state):
        channels = state.channels * math.prod(state.positions)
        return state.mapped(mean_at_equal_positions, positions=(), channels=channels)

    def layer_norm(self, layer, state):
        std = np.sqrt(state.variances + layer.eps)
        return state.mapped(lambda k: k / std[:, None, :, None] / std[None, :, None, :])

    def residual(self, layer, state):
        for _ in range(layer.repeat):
            skip, branch = self.through(layer.skip, state), self.through(layer.branch, state)
            nngp = layer.skip_scale**2 * skip.nngp + layer.branch_scale**2 * branch.nngp
            ntk = layer.skip_scale**2 * skip.ntk + layer.branch_scale**2 * branch.ntk
            state = replace(branch, nngp=nngp, ntk=ntk)
        return state

    def attention(self, layer, state):
        """With scores scaled by 1/d and tied keys, the scores are K itself (arXiv:2006.10540)."""
        shares = special.softmax(layer.score_scale * state.own, axis=2)
        inner = layer.width if layer.head_width is None else layer.heads * layer.head_width
        values = self.affine(state, state.channels, inner, 1.0, None)
        averaged = values.mapped(lambda k: shares[:, None] @ k @ shares[None].swapaxes(2, 3))
        return self.weighted(layer, averaged, inner)


def of_inputs(x):
    """K is the mean over channels of x(p) x′(q), and T is 0."""
    flat = x.reshape(len(x), x.shape[1], -1)
    nngp = np.einsum("icp,jcq->ijpq", flat, flat) / x.shape[1]
    return State(nngp, np.zeros_like(nngp), x.shape[2:], x.shape[1], is_wide=False)


def literal_kernels(network, x, parameterization="ntk", activations=RULES):
    """The NNGP and the NTK, by kind, over (layer, x, x′). The layers are the hidden ones with weights, then the output.

    Layers that are not linear must come after the first weights.
    """
    rules, state, reported = Rules(parameterization, activations), of_inputs(np.asarray(x, float)), []
    *hidden, last = (each for layer in network.layers for each in layer.unrolled())
    for layer in hidden:
        state = rules.through([layer], state)
        if any(hasattr(each, "weights") for each in layer.with_inner_layers()):
            reported.append(state)
    reported.append(rules.through([last], state))
    return {kind: np.array([each.value(kind) for each in reported]) for kind in ("nngp", "ntk")}

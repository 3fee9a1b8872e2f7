"""The reference sampler: real weight matrices in float64, with its own laws and activations."""

import numpy as np
from scipy import special, stats

ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "leaky_relu(0.25)": lambda z: np.where(z > 0, z, 0.25 * z),
    "linear": lambda z: z,
    "abs": np.abs,
    "step": lambda z: (z > 0) * 1.0,
    "sign": np.sign,
    "tanh": np.tanh,
    "erf": special.erf,
    "sigmoid": special.expit,
    "gelu": lambda z: z * special.ndtr(z),
    "silu": lambda z: z * special.expit(z),
    "elu": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
    "softplus": lambda z: np.logaddexp(0, z),
    "sin": np.sin,
    "square": np.square,
}
CONTINUOUS = {
    "normal": stats.norm(),
    "uniform": stats.uniform(-(3**0.5), 2 * 3**0.5),
    "laplace": stats.laplace(scale=0.5**0.5),
    "truncated_normal": stats.truncnorm(-2, 2, scale=1 / stats.truncnorm(-2, 2).std()),
    "student_t(5)": stats.t(5, scale=0.6**0.5),
}
IID_LAWS = [*CONTINUOUS, "rademacher"]
LAWS = [*IID_LAWS, "orthogonal"]


def draw_law(rng, law, shape):
    if law == "rademacher":
        return rng.choice([-1.0, 1.0], shape)
    if law == "orthogonal":
        *batch, rows, columns = shape
        q, r = np.linalg.qr(rng.standard_normal((*batch, max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diagonal(r, axis1=-2, axis2=-1))[..., None, :] * max(rows, columns) ** 0.5
        return q if rows >= columns else q.swapaxes(-1, -2)
    if law == "truncated_normal":
        return special.ndtri(rng.uniform(*special.ndtr([-2, 2]), shape)) / stats.truncnorm(-2, 2).std()
    return CONTINUOUS[law].rvs(shape, random_state=rng)


def literal(network, n, inputs, seed=0):
    """Pre-activations of every affine map, as (network, unit, input), and the readout's weights."""
    rng = np.random.default_rng(seed)
    h = rng.standard_normal((n, 1, 1)) if isinstance(inputs, str) else np.asarray(inputs, float).T[None]
    layers = []
    for width in (*network.widths, 1):
        fan_in = h.shape[1]
        bias_variance = network.bias_variance / (fan_in if network.bias_scaling == "fan_in" else 1)
        w = draw_law(rng, network.weights, (n, width, fan_in)) * (network.weight_variance / fan_in) ** 0.5
        z = w @ h + draw_law(rng, network.biases, (n, width, 1)) * bias_variance**0.5
        if network.weights == "rademacher":  # sums that cancel exactly do not in floating point
            z[np.abs(z) < 1e-12 * np.abs(h).max(axis=1, keepdims=True)] = 0
        layers.append(z)
        h = ACTIVATIONS[network.activation](z)
    return layers, w[:, 0]


def literal_outputs(network, n, inputs, seed=0):
    return literal(network, n, inputs, seed)[0][-1][:, 0]


def agreement(ours, theirs):
    """The least Kolmogorov-Smirnov p-value over each output, and over mixtures that test their joint law."""

    def views(y):
        # Coarse rounding makes atoms coincide whatever the precision of the arithmetic.
        mixed = [y[:, 0] - y[:, -1], y[:, 0] * y[:, 1]] if y.shape[1] > 1 else []
        return [np.round(each * np.pi, 3) for each in (*y.T, *mixed)]

    pairs = zip(views(ours), views(theirs), strict=True)
    zeros = [[(y[:, 0] == 0).sum(), (y[:, 0] != 0).sum()] for y in (ours, theirs)]
    return min(stats.fisher_exact(zeros).pvalue, *(stats.ks_2samp(a, b, method="asymp").pvalue for a, b in pairs))

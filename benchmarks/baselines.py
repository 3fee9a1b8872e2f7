"""Three literal samplers, each written for speed: float32, buffers reused, batches sized for the cache."""

import math

import numpy as np
import scipy.special
import torch
from torch import nn

from gmdist.network.laws import CUT, CUT_MASS, CUT_STD

#: Weights that NumPy makes at once in a wide layer. More leaves the cache, and costs page faults.
PATCH = 2**15

NUMPY_ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0, out=z),
    "linear": lambda z: z,
    "abs": lambda z: np.abs(z, out=z),
    "step": lambda z: (z > 0).astype(np.float32),
    "sign": np.sign,
    "square": lambda z: np.square(z, out=z),
    "tanh": lambda z: np.tanh(z, out=z),
    "sin": lambda z: np.sin(z, out=z),
}


def fill_torch(w, law, std):
    if law.family == "normal":
        w.normal_(0, std)
    elif law.family == "uniform":
        w.uniform_(-std * math.sqrt(3), std * math.sqrt(3))
    elif law.family == "rademacher":
        w.random_(0, 2).mul_(2 * std).sub_(std)
    elif law.family == "laplace":
        w.uniform_(-1 + 1e-7, 1)
        w.copy_(w.abs().neg_().log1p_().copysign_(w)).mul_(std / math.sqrt(2))
    elif law.family == "truncated_normal":
        w.uniform_(-CUT_MASS, CUT_MASS).erfinv_().mul_(std * math.sqrt(2) / CUT_STD).clamp_(
            -CUT / CUT_STD, CUT / CUT_STD
        )
    elif law.family == "student_t":
        w.copy_(law.from_uniforms(1 - torch.rand_like(w), torch.rand_like(w))).mul_(std)
    else:
        rows, columns = w.shape[-2:]
        tall = w.normal_() if rows >= columns else w.normal_().mT
        q, r = torch.linalg.qr(tall)
        tall.copy_(q * r.diagonal(dim1=-2, dim2=-1).sign()[..., None, :] * (std * math.sqrt(max(rows, columns))))


@torch.inference_mode()
def linear_loop(network, x, n, rebuild=False):
    """One network at a time. The modules are built once and redrawn, unless `rebuild`, as the authors did."""
    layers, x = network.chain.affines(x.shape[1]), torch.tensor(x, dtype=torch.float32)
    weights, biases, activation = network.chain.weight_law, network.chain.bias_law, network.chain.nonlinearity.function
    out, modules = torch.empty(n, len(x)), []
    for i in range(n):
        if rebuild or not modules:
            modules = [nn.Linear(layer.fan_in, layer.width, bias=bool(layer.bias_variance)) for layer in layers]
        h = x
        for module, layer in zip(modules, layers, strict=True):
            if not rebuild:
                fill_torch(module.weight, weights, math.sqrt(layer.weight_variance))
                if layer.bias_variance:
                    fill_torch(module.bias, biases, math.sqrt(layer.bias_variance))
            h = module(h) if module is modules[-1] else activation(module(h))
        out[i] = h[:, 0]
    return out.numpy()


def batch_size(layers, n, values):
    """Even batches, so that the last one does not draw many networks for nothing."""
    most = max(1, values // max(layer.fan_in * layer.width for layer in layers))
    return math.ceil(n / math.ceil(n / most))


@torch.inference_mode()
def batched_torch(network, x, n, device="cpu"):
    layers, x = network.chain.affines(x.shape[1]), torch.tensor(x.T, dtype=torch.float32, device=device)
    batch, activation = (
        batch_size(layers, n, 2**17 if device == "cpu" else 2**28),
        network.chain.nonlinearity.function,
    )
    buffers = [torch.empty(batch, layer.width, layer.fan_in, device=device) for layer in layers]
    out = []
    for _ in range(0, n, batch):
        h = x.expand(batch, -1, -1)
        for w, layer in zip(buffers, layers, strict=True):
            fill_torch(w, network.chain.weight_law, math.sqrt(layer.weight_variance))
            h = torch.bmm(w, h)
            if layer.bias_variance:
                b = torch.empty(batch, layer.width, 1, device=device)
                fill_torch(b, network.chain.bias_law, math.sqrt(layer.bias_variance))
                h += b
            h = h if layer is layers[-1] else activation(h)
        out.append(h[:, 0])
    return torch.cat(out)[:n].cpu().numpy()


def draw_numpy(rng, law, shape):
    """Float32 values, and the factor that gives them variance 1. It is applied after the product."""
    size = math.prod(shape)
    if law.family == "normal":
        return rng.standard_normal(shape, np.float32), 1.0
    if law.family == "rademacher":
        bits = np.unpackbits(rng.bit_generator.random_raw(size // 64 + 1).view(np.uint8), count=size)
        return np.subtract(bits, np.float32(0.5), dtype=np.float32).reshape(shape), 2.0
    if law.family == "student_t":
        return rng.standard_t(law.tail_index, shape).astype(np.float32), math.sqrt(1 - 2 / law.tail_index)
    # The generator's raw words, two weights to each: the quickest uniforms that NumPy has.
    words = rng.bit_generator.random_raw(size // 2 + 1).view(np.int32)[:size].astype(np.float32).reshape(shape)
    if law.family == "laplace":
        return np.copysign(np.log(np.abs(words) * np.float32(2.0**-31) + np.float32(2.0**-33)), words), math.sqrt(0.5)
    if law.family == "truncated_normal":
        return scipy.special.erfinv(words * np.float32(CUT_MASS * 2.0**-31)), math.sqrt(2) / CUT_STD
    return words, math.sqrt(3) * 2.0**-31


def numpy_sfc64(network, x, n):
    """Narrow layers put networks on the last axis, where einsum vectorises; wide ones use BLAS."""
    layers, rng = network.chain.affines(x.shape[1]), np.random.Generator(np.random.SFC64(0))
    in_torch = network.chain.nonlinearity.function
    activation = NUMPY_ACTIVATIONS.get(network.activation, lambda z: in_torch(torch.from_numpy(z)).numpy())
    narrow = max(layer.width for layer in layers) <= 16 and len(x) < 4
    batch, x, out = batch_size(layers, n, 2**17 if narrow else PATCH), x.T.astype(np.float32), []
    for _ in range(0, n, batch):
        h = np.repeat(x[..., None], batch, -1) if narrow else x
        for layer in layers:
            if narrow:
                w, unit = draw_numpy(rng, network.chain.weight_law, (layer.width, layer.fan_in, batch))
                h = np.einsum("ujn,jmn->umn", w, h)
            else:
                z = np.empty((batch, layer.width, x.shape[1]), np.float32)
                step = max(1, PATCH // layer.fan_in)
                for top in range(0, layer.width, step):
                    part = z[:, top : top + step]
                    w, unit = draw_numpy(rng, network.chain.weight_law, (*part.shape[:2], layer.fan_in))
                    np.matmul(w, h, out=part)
                h = z
            h *= np.float32(unit * math.sqrt(layer.weight_variance))
            if layer.bias_variance:
                b, unit = draw_numpy(
                    rng, network.chain.bias_law, (layer.width, 1, batch) if narrow else (batch, layer.width, 1)
                )
                h += b * np.float32(unit * math.sqrt(layer.bias_variance))
            h = h if layer is layers[-1] else activation(h)
        out.append(h[0].T if narrow else h[:, 0])
    return np.concatenate(out)[:n]


def baselines_for(network):
    every = {"nn.Linear loop": linear_loop, "batched torch": batched_torch, "NumPy SFC64": numpy_sfc64}
    return {name: run for name, run in every.items() if network.chain.weight_law.independent or run is not numpy_sfc64}

"""neural-tangents' side of `layer_kernels`, under its own interpreter. It answers each line of JSON with another."""

import json
import math
import os
import sys
import time

# On one core its threads cannot waste CPU time waiting for each other.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import numpy as np
from neural_tangents import stax

#: A float32 that is this many times slower than float64 is not tried at larger batches.
HOPELESS = 1.5


def layer(table, axes):
    kind = table["layer"]
    weight_std = table.get("weight_variance", 1) ** 0.5
    bias_std = table.get("bias_variance", 0) ** 0.5 or None  # None skips the addition
    if kind == "dense":
        return stax.Dense(1, weight_std, bias_std)
    if kind == "conv":
        window, strides = (table["size"],) * axes, (table["stride"],) * axes
        return stax.Conv(1, window, strides, table["padding"].upper(), weight_std, bias_std)
    if kind == "avg_pool":
        return stax.AvgPool((table["size"],) * axes, (table["size"],) * axes)
    if kind == "attention":
        return stax.GlobalSelfAttention(
            1, 1, 1, 1, W_query_std=table["score_scale"], W_out_std=weight_std, b_std=bias_std
        )
    if kind == "residual":
        paths = stax.parallel(stax.Identity(), serial(table["branch"], axes))
        return stax.serial(stax.FanOut(2), paths, stax.FanInSum())
    if kind == "tanh":
        return stax.ElementwiseNumerical(jax.numpy.tanh, deg=25)
    plain = {"relu": stax.Relu, "gelu": stax.Gelu, "layer_norm": stax.LayerNorm}
    return (plain | {"flatten": stax.Flatten, "global_avg_pool": stax.GlobalAvgPool})[kind]()


def serial(tables, axes):
    """`stax.serial` finds for itself when the entries K(p, p) are enough, as before `flatten`."""
    return stax.serial(*(layer(table, axes) for table in tables))


def timed(kernel, x1, x2):
    """The least CPU time a pair, with compilation left out, and the kernel. Long calls are made only once."""
    compiled, times = kernel.lower(x1, x2).compile(), []
    while sum(times) < 0.5:
        start = time.process_time()
        result = compiled(x1, x2).block_until_ready()
        times.append(time.process_time() - start)
    return min(times) / (len(x1) * len(x2)), np.asarray(result)


def answer(layers, kind, batches, file):
    sets = np.moveaxis(np.load(file), 2, -1)  # channels last is its own layout
    kernel_fn = serial(layers, sets.ndim - 3)[2]
    seconds = {"float64": {}, "float32": {}}
    for dtype, found in seconds.items():
        # It computes in the widest type that is on, whatever its inputs are.
        jax.config.update("jax_enable_x64", dtype == "float64")
        kernel = jax.jit(lambda x1, x2: kernel_fn(x1, x2, get=kind))
        for batch in batches:
            best = min(found.values(), default=math.inf)
            found[batch], result = timed(kernel, *(jax.numpy.asarray(x[:batch], dtype) for x in sets))
            assert result.dtype == dtype
            if dtype == "float64":
                corner = result[:4, :4]
            if found[batch] > best or found[batch] > HOPELESS * seconds["float64"].get(batch, math.inf):
                break
    best = {dtype: min((took, batch) for batch, took in found.items()) for dtype, found in seconds.items()}
    return {"best": best, "corner": corner.tolist()}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)

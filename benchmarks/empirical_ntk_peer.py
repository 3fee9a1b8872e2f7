"""neural-tangents' side of `empirical_ntk`, under its own interpreter. It prints the CPU time of each of its ways."""

import json
import math
import os
import sys
import time

# On one core its threads cannot waste CPU time waiting for each other.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import neural_tangents
from neural_tangents import stax

WAYS = {1: "contraction", 2: "products", 3: "structured"}


def network(model, outputs):
    laws = {"W_std": 2**0.5, "b_std": 0.1, "parameterization": "standard"}
    if model == "dense":
        return stax.serial(*[stax.Dense(512, **laws), stax.Relu()] * 3, stax.Dense(outputs, **laws))
    conv = stax.Conv(16, (3, 3), padding="SAME", **laws)
    branch = stax.serial(stax.Relu(), conv, stax.Relu(), conv)
    block = stax.serial(stax.FanOut(2), stax.parallel(stax.Identity(), branch), stax.FanInSum())
    return stax.serial(conv, *[block] * 3, stax.GlobalAvgPool(), stax.Dense(outputs, **laws))


def times(model, outputs, shape, ways):
    """Compilation is left out. A way that fails is reported, and has no time."""
    init, apply, _ = network(model, outputs)
    x = jax.random.normal(jax.random.PRNGKey(0), (shape[0], *shape[2:], shape[1]))  # channels last is its own layout
    parameters, found = init(jax.random.PRNGKey(1), x.shape)[1], {}
    for way in ways:
        kernel, took = neural_tangents.empirical_ntk_fn(apply, vmap_axes=0, implementation=way), []
        try:
            compiled = jax.jit(lambda x, p, kernel=kernel: kernel(x, None, p)).lower(x, parameters).compile()
        except Exception as error:
            print(f"neural-tangents, {WAYS[way]}: {error!r:.200}", file=sys.stderr)
            continue
        while sum(took) < 0.5:
            start = time.process_time()
            compiled(x, parameters).block_until_ready()
            took.append(time.process_time() - start)
        found[WAYS[way]] = min(took, default=math.inf)
    return found


if __name__ == "__main__":
    print(json.dumps([times(*case) for case in json.loads(sys.argv[1])]))

"""neural-tangents' side of `keeping`, under its own interpreter. It prints a line of JSON for its quickest settings."""

import json
import os
import sys
import time

# On one core its threads cannot waste CPU time waiting for each other.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import neural_tangents as nt
import numpy as np
from neural_tangents import stax

NETWORKS = 20
#: Its third implementation fails with this version of JAX. The NNGP has only one.
SETTINGS = {
    "nngp": [{}],
    "ntk": [{"implementation": way, "vmap_axes": axes} for way in (1, 2) for axes in (0, None)],
}


def seconds_per_network(init, apply, x, kind, settings):
    """In float32, which is its quicker type, and with compilation left out."""
    kernel = nt.monte_carlo_kernel_fn(init, apply, jax.random.PRNGKey(0), NETWORKS, device_count=0, **settings)
    times = []
    for _ in range(3):
        start = time.process_time()
        jax.block_until_ready(kernel(x, None, kind))
        times.append(time.process_time() - start)
    return min(times) / NETWORKS


def main(width, depth, inputs):
    hidden = [stax.Dense(width, 2**0.5), stax.Relu()] * depth
    init, apply, _ = stax.serial(*hidden, stax.Dense(1, 2**0.5))
    x = jax.numpy.asarray(np.array(inputs), "float32")
    times = {
        kind: [seconds_per_network(init, apply, x, kind, each) for each in ways] for kind, ways in SETTINGS.items()
    }
    print(json.dumps({kind: min(each) for kind, each in times.items()}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))

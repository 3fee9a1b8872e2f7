"""One timed case, in a process of its own. It runs under the peer's interpreter too, so it imports little."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def ours(case):
    import gmdist

    settings = {name: case[name] for name in ("depth", "activation", "weight_variance", "bias_variance")}
    if not case["fit"]:
        return lambda x, *_: gmdist.nngp_kernel(gmdist.Network(**settings), x)
    return lambda x, y, test: gmdist.NNGPClassifier(**settings, noise=1e-10).fit(x, y).predict(test)


def theirs(case):
    import jax

    jax.config.update("jax_enable_x64", True)
    import neural_tangents as nt
    from neural_tangents import stax

    dense = stax.Dense(1, W_std=case["weight_variance"] ** 0.5, b_std=case["bias_variance"] ** 0.5)
    activation = stax.Relu() if case["activation"] == "relu" else stax.ElementwiseNumerical(jax.numpy.tanh, deg=25)
    kernel = jax.jit(stax.serial(*[dense, activation] * case["depth"], dense)[2], static_argnames="get")
    if not case["fit"]:
        # Its quadrature holds 625 numbers for each entry, so it must go in batches.
        kernel = kernel if case["activation"] == "relu" else nt.batch(kernel, batch_size=100, device_count=0)
        return lambda x, *_: np.asarray(kernel(x, None, get="nngp"))

    def fit(x, y, test):
        predict = nt.predict.gp_inference(kernel(x, None, get="nngp"), np.eye(10)[y] - 0.1, 1e-10, True)
        return np.asarray(predict("nngp", kernel(test, x, get="nngp"))).argmax(1)

    return fit


if __name__ == "__main__":
    case, data = json.loads(sys.argv[2]), np.load(sys.argv[3])
    work, arguments = {"ours": ours, "theirs": theirs}[sys.argv[1]](case), (data["x"], data["y"], data["test"])
    work(*(each[: case["warm"]] for each in arguments))
    cpu, wall = time.process_time(), time.perf_counter()
    result = work(*arguments)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    check = (result == data["labels"]).mean() if case["fit"] else result[0, 1]
    # getrusage would count the parent's peak too.
    memory = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(json.dumps({"cpu": cpu, "wall": wall, "memory": memory, "check": float(check)}))

"""The kernel of every activation, in a process of its own. It runs under the peer's interpreter too."""

import json
import sys
import timeit

import numpy as np

DEPTH = 5


def ours(name):
    import gmdist

    return lambda x: gmdist.nngp_kernel(gmdist.Network(depth=DEPTH, activation=name, weight_variance=1), x)


def theirs(name):
    import jax

    jax.config.update("jax_enable_x64", True)
    from neural_tangents import stax

    closed = {"relu": stax.Relu(), "leaky_relu(0.25)": stax.LeakyRelu(0.25), "linear": stax.Identity()}
    closed |= {"abs": stax.Abs(), "sign": stax.Sign(), "step": stax.RectifiedMonomial(0), "square": stax.Monomial(2)}
    closed |= {"erf": stax.Erf(), "sin": stax.Sin(), "gelu": stax.Gelu()}
    layer = closed.get(name) or stax.ElementwiseNumerical(getattr(jax.nn, name), deg=25)
    kernel = jax.jit(stax.serial(*[stax.Dense(1), layer] * DEPTH, stax.Dense(1))[2], static_argnames="get")
    return lambda x: np.asarray(kernel(x, None, get="nngp"))


def times(kernel, sizes):
    for n in sizes:
        x = np.random.default_rng(0).standard_normal((n, 37))
        _, *later = timeit.repeat(lambda x=x: kernel(x), number=1, repeat=4)
        yield min(later)
    # The peer compiles for each new shape.
    yield timeit.timeit(lambda: kernel(x[:41]), number=1)


if __name__ == "__main__":
    side = {"ours": ours, "theirs": theirs}[sys.argv[1]]
    print(json.dumps({name: list(times(side(name), sizes)) for name, sizes in json.loads(sys.argv[2]).items()}))

"""The NNGP's Triton loops. Run in a process of its own, since Triton picks its interpreter when they are defined."""

import sys

import numpy as np

from gmdist import Network, nngp_kernel
from gmdist.theory.kernels import triton_loops
from tests import pretend_cuda
from tests.literal import ACTIVATIONS

#: The most launches for each layer. The rest are series.
LAUNCHES_A_LAYER = {"step": 4, "sign": 4, "square": 4, "erf": 13, "sin": 20, "gelu": 29, "elu": 40}
LAUNCHES_A_LAYER |= dict.fromkeys(["relu", "linear", "abs", "leaky_relu"], 0)


def same_as_the_cpu():
    """On more rows and columns than one program takes, with equal, opposite and nearly equal ones."""
    x = np.random.default_rng(0).standard_normal((triton_loops.COLUMNS + 3, 9))
    x[1], x[2], x[3], x[4] = x[0], -x[0], x[0] + 1e-4 * x[5], 0
    for activation in ACTIVATIONS:
        network = Network(depth=3, activation=activation, weight_variance=0.9)
        rows = x[: triton_loops.ROWS + 1]
        pretend_cuda.reset()
        ours, expected = nngp_kernel(network, rows, x, device="cuda"), nngp_kernel(network, rows, x)
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-11 * expected.max(), err_msg=activation)
        used = pretend_cuda.usage()
        assert used.launches <= 7 + 3 * LAUNCHES_A_LAYER.get(activation.partition("(")[0], 4), (activation, used)
    network = Network(depth=40, activation="leaky_relu(0.3)", bias_variance=0.4)
    np.testing.assert_allclose(nngp_kernel(network, x[:1], x, device="cuda"), nngp_kernel(network, x[:1], x), 1e-13)


def compile_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    sizes = {"ROWS": triton_loops.ROWS, "COLUMNS": triton_loops.COLUMNS, "BASIS": 8, "POINTS": triton_loops.POINTS}
    for name in ("mix", "arc_cosine", "series", "coefficients"):
        kernel = getattr(triton_loops, f"{name}_kernel")
        constants = {each: sizes[each] for each in kernel.arg_names if each in sizes}
        counts = {"rows", "columns", "maps", "terms", "points", "row_length"}
        signature = {each: "i32" if each in counts else "*fp64" for each in kernel.arg_names}
        signature |= dict.fromkeys(constants, "constexpr") | ({"rows": "*i32"} if name == "coefficients" else {})
        compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"]
        assert ".f32" not in compiled.asm["ptx"], name  # no number passes through float32


if __name__ == "__main__":
    compile_for_sm_90() if sys.argv[1] == "compiled" else same_as_the_cpu()

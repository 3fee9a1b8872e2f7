"""Run in a process of its own, since Triton picks its interpreter when the kernel is defined."""

import sys

import torch

from gmdist.network.laws import law
from gmdist.sampling.backends import Address
from gmdist.sampling.cpu_backend import FusedCpu
from gmdist.sampling.triton_layer import FusedCuda, layer_kernel
from tests.literal import IID_LAWS


def same_as_the_cpu(device):
    torch.manual_seed(0)
    address = Address(0xDEADBEEF, 0xF0000001, 2**31 + 32, 128, 3, 7)
    cases = [(name, 3, 1, 3, torch.float32, False) for name in IID_LAWS]
    cases += [("uniform", 1, 1, 67, torch.float32, True), ("rademacher", 66, 17, 3, torch.float64, True)]
    for name, fan_in, inputs, width, dtype, add in cases:
        h, expected = torch.randn(fan_in, inputs, 144, dtype=dtype), torch.randn(width, inputs, 144, dtype=dtype)
        out = expected.to(device, copy=True)
        FusedCpu().multiply(law(name), h, 0.7, expected, address, add=add)
        FusedCuda(torch.device(device)).multiply(law(name), h.to(device), 0.7, out, address, add=add)
        torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-4 if dtype == torch.float32 else 1e-12)


def compiles_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    for name, kind, inputs in [*((law(name).family, "*fp32", 1) for name in IID_LAWS), ("rademacher", "*fp64", 16)]:
        constants = {"LAW": name, "NETWORKS": 128, "INPUTS": inputs}
        signature = dict.fromkeys(layer_kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
        signature |= {"h": kind, "out": kind, "address": "*i64", "numbers": "*fp64"}
        compiled = triton.compile(
            triton.compiler.ASTSource(layer_kernel, signature, constants), GPUTarget("cuda", 90, 32)
        )
        assert compiled.asm["cubin"]


if __name__ == "__main__":
    compiles_for_sm_90() if sys.argv[1] == "compile" else same_as_the_cpu(sys.argv[1])

"""The pretend card, with Triton's kernels run by its interpreter, in this process and whenever Triton was imported."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from scipy import special
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from gmdist.sampling.backends.cuda import backend as cuda_backend
from tests.pretend_cuda import count_launch, pretend_cuda

#: The interpreter lacks CUDA's mathematical library.
_LIBDEVICE = {name: getattr(np, name) for name in ("sin", "tanh", "expm1", "log1p")}
_LIBDEVICE |= {"erf": special.erf, "erfc": special.erfc}


def _on_blocks(function):
    return lambda x: tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


@contextmanager
def pretend_triton(networks=None, *, computes=True, **machine):
    """Yields the card's Usage. Programs that take many `networks` at once make the interpreter far quicker.

    Without `computes`, kernels are only counted, at any size, and the draws mean nothing.
    """

    def count(kernel, *args, **kwargs):
        count_launch(kernel.__name__)
        if kernel.__name__ == "nearest_kernel":  # the host reads its result: no two inputs are near
            with torch._C.DisableTorchFunction():
                args[2].zero_()[0] = kwargs["FAR"]

    def launch(kernel, *args, **kwargs):
        core = interpreter._patch_lang(tl.zeros.fn)  # Triton's own helpers are written in `tl.core`
        try:
            with np.errstate(all="ignore"), patch.object(JITFunction, "__call__", call):
                return _interpreted(kernel.fn).run(*args, **kwargs)
        finally:
            core.restore()

    def call(helper, *args, **kwargs):
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", launch if computes else count))
        stack.enter_context(patch.multiple(libdevice, **{name: _on_blocks(each) for name, each in _LIBDEVICE.items()}))
        if networks:
            sizes = {"NETWORKS_PER_PROGRAM": networks, "VALUES_PER_PROGRAM": 32 * networks}
            stack.enter_context(patch.multiple(cuda_backend, **sizes))
        yield stack.enter_context(pretend_cuda(triton=True, **machine))

"""Triton's own launch path and compiler, for a card that is not there."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

_SM_90 = SimpleNamespace(
    get_current_device=lambda: "absent",
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)


@contextmanager
def recorded_launches():
    """Yields a list that gets each launch's kernel, arguments and keywords."""
    launches, run = [], JITFunction.run

    def record(kernel, *args, **kwargs):
        launches.append((kernel, args, kwargs))
        return run(kernel, *args, **kwargs)

    with patch.object(JITFunction, "run", record):
        yield launches


def compiled_for_sm_90(launches):
    """The distinct kernels that these launches would have made Triton compile."""
    with patch.object(driver, "_active", _SM_90):
        return {kernel.run(*args, **kwargs | {"warmup": True}) for kernel, args, kwargs in launches}

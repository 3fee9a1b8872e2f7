"""Preloaded by the workers that gmdist starts, so that they are ready while the rest is still starting."""

import gc
from importlib import import_module

_MODULES = (
    "gmdist.sweep.tasks",
    "gmdist.sweep.runner",
    "gmdist.summary.cell",
    "gmdist.sampling.fused_network",
)


def dask_setup(worker: object) -> None:
    gc.disable()
    for module in _MODULES:
        import_module(module)
    import_module("gmdist.stats.jackknife").blocks_of(0, 1)  # Numba's first call sets Numba itself up
    gc.freeze()
    gc.enable()

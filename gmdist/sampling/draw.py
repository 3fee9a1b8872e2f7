"""Any range of draws of an ensemble, the same however the work is divided."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gmdist.compute import in_threads, resolve_device
from gmdist.sampling.blocks import BLOCK_SIZES, block_size
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.norms import forward_norms
from gmdist.sampling.record import Trace


def _method(ensemble: Ensemble, device: str) -> Callable[[range], Trace]:
    """The forward pass. Torch is loaded only for one that uses it."""
    if ensemble.runs_whole(device):
        from gmdist.sampling.fused_network import FusedNetworks

        return FusedNetworks(ensemble)
    if ensemble.norm_only:
        return partial(forward_norms, ensemble)
    from gmdist.sampling.forward import backend_for, forward

    return partial(forward, ensemble, backend_for(device))


def draw(ensemble: Ensemble, wanted: range, device: str = "cpu", threads: int = 1) -> dict[str, np.ndarray]:
    device = resolve_device(device)
    shapes = {name: ensemble.shape(name, len(wanted)) for name in ensemble.variables}
    # One allocation gets huge pages sooner, and page faults cost a narrow network as much as its weights do.
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(np.empty(ends[-1]), ends[:-1])
    result = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    size, forward = block_size(ensemble, device), _method(ensemble, device)

    def draw_block(start: int) -> None:
        low, high = max(start, wanted.start), min(start + size, wanted.stop)
        stop = high + -high % BLOCK_SIZES[0] if ensemble.runs_whole(device) else start + size
        # Networks that leave float64's range are marked, not warned about.
        with np.errstate(all="ignore"):
            values = forward(range(start, stop)).variables()
        for name, array in result.items():
            array[low - wanted.start : high - wanted.start] = values[name][low - start : high - start]

    starts = range(wanted.start // size * size, wanted.stop, size)
    in_threads(draw_block, starts, threads if device == "cpu" else 1)
    return result

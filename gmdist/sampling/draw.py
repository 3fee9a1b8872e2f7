"""Any range of draws of an ensemble, the same however the work is divided."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from gmdist.sampling.backends import Backend
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.forward import forward
from gmdist.sampling.norms import forward_norms


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Torch rounds differently where it splits an array, so threads take whole blocks instead."""
    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)


def draw(ensemble: Ensemble, wanted: range, backend: Backend, threads: int = 1) -> dict[str, np.ndarray]:
    result = {name: np.empty(ensemble.shape(name, len(wanted))) for name in ensemble.variables}
    size = ensemble.block(backend.device.type)

    def draw_block(start: int) -> None:
        networks = range(start, start + size)
        # Networks that leave float64's range are marked, not warned about.
        with _one_torch_thread(), torch.inference_mode(), np.errstate(all="ignore"):
            trace = (
                forward_norms(ensemble, networks)
                if ensemble.norm_only
                else forward(ensemble, backend, networks)
            )
            values = trace.variables()
        low, high = max(start, wanted.start), min(networks.stop, wanted.stop)
        for name, array in result.items():
            array[low - wanted.start : high - wanted.start] = values[name][low - start : high - start]

    starts = range(wanted.start // size * size, wanted.stop, size)
    with _one_torch_thread():
        if threads == 1 or len(starts) == 1:
            for start in starts:
                draw_block(start)
        else:
            with ThreadPoolExecutor(threads) as pool:
                for first in range(0, len(starts), 1024):  # bounds the queue
                    list(pool.map(draw_block, starts[first : first + 1024]))
    return result

"""Any range of draws of an ensemble, the same however the work is divided."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np

from gmdist.sampling.devices import resolve_device
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.norms import forward_norms
from gmdist.sampling.record import Trace


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Torch rounds differently where it splits an array, so threads take whole blocks instead."""
    import torch

    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)


def _method(
    ensemble: Ensemble, device: str
) -> tuple[Callable[[range], Trace], Callable[[], AbstractContextManager[None]]]:
    """The forward pass, and the context that it runs in. Torch is loaded only for those that use it."""
    if ensemble.norm_only:
        return partial(forward_norms, ensemble), nullcontext
    if ensemble.fuses_whole and device == "cpu":
        from gmdist.sampling.fused_network import forward_fused

        return partial(forward_fused, ensemble), nullcontext
    from gmdist.sampling.backends import backend_for
    from gmdist.sampling.forward import forward

    return partial(forward, ensemble, backend_for(device)), one_torch_thread


def draw(ensemble: Ensemble, wanted: range, device: str = "cpu", threads: int = 1) -> dict[str, np.ndarray]:
    device = resolve_device(device)
    result = {name: np.empty(ensemble.shape(name, len(wanted))) for name in ensemble.variables}
    size, (forward, context) = ensemble.block(device), _method(ensemble, device)

    def draw_block(start: int) -> None:
        # Networks that leave float64's range are marked, not warned about.
        with context(), np.errstate(all="ignore"):
            values = forward(range(start, start + size)).variables()
        low, high = max(start, wanted.start), min(start + size, wanted.stop)
        for name, array in result.items():
            array[low - wanted.start : high - wanted.start] = values[name][low - start : high - start]

    starts = range(wanted.start // size * size, wanted.stop, size)
    with context():
        if threads == 1 or len(starts) == 1 or device != "cpu":
            for start in starts:
                draw_block(start)
        else:
            with ThreadPoolExecutor(threads) as pool:
                for first in range(0, len(starts), 1024):  # bounds the queue
                    list(pool.map(draw_block, starts[first : first + 1024]))
    return result

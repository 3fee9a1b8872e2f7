"""Any range of draws of an ensemble, the same however the work is divided."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gmdist.compute import in_threads, resolve_device
from gmdist.sampling.blocks import BLOCK_SIZES, card_block_size, fixed_block_size
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.norms import forward_norms
from gmdist.sampling.record import Loss, Trace


def _method(ensemble: Ensemble, device: str) -> tuple[Callable[[range], Trace], bool]:
    """The forward pass, and whether it draws any range exactly. Torch is loaded only for one that uses it."""
    if ensemble.runs_whole(device):
        from gmdist.sampling.fused_network import FusedNetworks

        return FusedNetworks(ensemble), False
    if ensemble.norm_only:
        return partial(forward_norms, ensemble), False
    from gmdist.sampling.forward import backend_for, forward

    backend = backend_for(device)
    return partial(forward, ensemble, backend), backend.by_index


def draw(ensemble: Ensemble, wanted: range, device: str = "cpu", threads: int = 1) -> dict[str, np.ndarray]:
    return draw_with_loss(ensemble, wanted, device, threads)[0]


def separation_note(ensemble: Ensemble) -> str:
    """What float64 loses of the inputs' differences, as a sentence, or nothing. It draws one block to see."""
    loss = draw_with_loss(ensemble, range(1))[1] if ensemble.inputs.count > 1 else None
    return "" if loss is None else str(loss)


def draw_with_loss(
    ensemble: Ensemble, wanted: range, device: str = "cpu", threads: int = 1
) -> tuple[dict[str, np.ndarray], Loss | None]:
    """The draws, and the gravest loss of a separation in their blocks."""
    device = resolve_device(device)
    if ensemble.norm_only:  # nothing here is worth a card, so it gets the CPU's threads and draws
        device = "cpu"
    losses: dict[int, Loss] = {}
    shapes = {name: ensemble.shape(name, len(wanted)) for name in ensemble.variables}
    # One allocation gets huge pages sooner, and page faults cost a narrow network as much as its weights do.
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(np.empty(ends[-1]), ends[:-1])
    result = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    forward, by_index = _method(ensemble, device)
    size = card_block_size(ensemble) if by_index else fixed_block_size(ensemble, device)

    def draw_block(start: int) -> None:
        low, high = max(start, wanted.start), min(start + size, wanted.stop)
        stop = high if by_index else start + size
        if ensemble.runs_whole(device):  # the rest of the block can be left out, but for whole lanes
            stop = high + -high % BLOCK_SIZES[0]
        # Networks that leave float64's range are marked, not warned about.
        with np.errstate(all="ignore"):
            trace = forward(range(start, stop))
            values = trace.variables()
        if trace.loss is not None:
            losses[start] = trace.loss
        for name, array in result.items():
            array[low - wanted.start : high - wanted.start] = values[name][low - start : high - start]

    starts = range(wanted.start if by_index else wanted.start // size * size, wanted.stop, size)
    in_threads(draw_block, starts, threads if device == "cpu" else 1)
    if ensemble.inputs.count > 1:
        from gmdist.sampling.separation import copy_related_inputs

        with np.errstate(all="ignore"):
            copy_related_inputs(ensemble, result)
    return result, max((losses[start] for start in sorted(losses)), key=lambda loss: loss.wrong.any(), default=None)

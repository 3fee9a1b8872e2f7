"""Losses under which a module's gradients are measured. Those with names need no targets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gmdist.errors import GmdistError, suggest

Loss = Callable[[Tensor], Tensor]


def mean_square(output: Tensor) -> Tensor:
    return output.square().mean()


def cross_entropy(logits: Tensor) -> Tensor:
    """The classes lie along the last axis, and the rows take them in turn as their labels."""
    if logits.ndim < 2 or logits.shape[-1] < 2:
        shape = tuple(logits.shape)
        raise GmdistError(f"loss: cross_entropy needs classes along the last axis, but the output has shape {shape}")
    rows = logits.reshape(-1, logits.shape[-1]).log_softmax(1)
    places = torch.arange(len(rows), device=rows.device)
    return -rows[places, places % rows.shape[1]].mean()


LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "mean_square": mean_square, "sum": torch.sum}


def checked_loss(loss: Any, record: tuple[str, ...]) -> Loss | None:
    if loss is None:
        return None
    if not record:
        raise GmdistError("loss: gradients are measured at recorded layers; add some to `record`")
    if isinstance(loss, str) and loss not in LOSSES:
        raise GmdistError(f"loss: {loss!r} is unknown; {suggest(loss, LOSSES)}")
    function: Loss = LOSSES[loss] if isinstance(loss, str) else loss
    if not callable(function):
        raise GmdistError(f"loss: must be a function of the output, or one of {', '.join(LOSSES)}; got {loss!r:.60}")
    return function

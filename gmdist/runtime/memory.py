"""Refusing work that would not fit, before it starts."""

from functools import cache

import numpy as np
import psutil

from gmdist.errors import GmdistError

#: Work of fewer bytes than this is taken to fit, without asking the system.
_SMALL = 2**28


def require_memory(field: str, size: float, what: str, way_out: str, free: float | None = None) -> None:
    if free is None and size > _SMALL:
        free = psutil.virtual_memory().available
    if free is not None and size > free:
        raise GmdistError(
            f"{field}: {what} needs {size / 1e9:,.2f} GB of memory, and {free / 1e9:,.2f} GB is free; {way_out}"
        )


def free_card_memory(device: str) -> int:
    """The bytes that new tensors can take. The driver counts torch's cache as used, but torch uses it again."""
    import torch

    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@cache
def reuse_freed_arrays() -> None:
    """Ask glibc to keep freed arrays of a few MB, so that the next block does not fault their pages in again.

    It raises its thresholds for mapping and for trimming to the largest mapping that has been freed, up to 32 MiB
    (see mallopt(3)). This one is never touched, so it costs nothing.
    """
    np.empty(31 * 2**20, np.uint8)

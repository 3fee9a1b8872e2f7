"""What the drawing of a range, and the cost model, need of any method."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np

    from gmdist.sampling.trace import Trace


class Blocks(NamedTuple):
    """How a method cuts a range of networks, on one device."""

    #: How many are drawn together.
    size: int
    #: A block can stop early at a multiple of this, and the networks before that are the same.
    stops_at: int
    #: Whether a draw depends on its index alone, so that a block may start anywhere.
    by_index: bool = False

    @property
    def unit(self) -> int:
        """Draws are wasted unless a range starts and ends at multiples of this."""
        return 1 if self.by_index else self.size


class Workload(NamedTuple):
    """What one network takes. `cost.py` turns it into seconds and bytes."""

    #: Roughly in nanoseconds of one core; and the same for the work that a GPU would do.
    work: float
    gpu_work: float
    #: Whether that work is mostly weights made in registers, and not small factors and moving memory.
    is_by_weights: bool
    #: The values of all its layers, and the most that the CPU holds at once.
    values: float
    values_held: float
    affine_maps: int
    #: How many it gives, over all inputs.
    outputs: int
    #: Whether the CPU draws it, whichever device is named.
    host_only: bool = False
    #: The work of the kernels that are kept. It is no part of `work`, so that keeping them changes no block.
    kernel_work: float = 0


class Method(Protocol):
    def blocks(self, device: str) -> Blocks: ...

    def card_blocks(self) -> Blocks:
        """On a GPU node. Unlike `blocks`, it does not ask what is installed here, so every machine routes alike."""

    def workload(self) -> Workload: ...

    def forward_on(self, device: str) -> Callable[[range], Trace]:
        """The forward pass of a block. Only this may load torch or compile anything."""

    def finish(self, draws: dict[str, np.ndarray]) -> None:
        """Any last change to a whole range of draws, in place."""

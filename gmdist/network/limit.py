"""What a layer may do to infinitely many channels. A layer's `limit` is to a `Limit` as its `forward` is to a `Run`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gmdist.network.activations import Activation
    from gmdist.network.layers.sequence import Step
    from gmdist.network.parameters import Affine, Window

#: Stands for a layer's values, of which only the NNGP and the NTK between positions are known.
Wide = Any


class Limit(Protocol):
    """Each method raises Mismatch if its rule does not hold for what it is given."""

    def through(self, steps: Iterable[Step], h: Wide, field: str) -> Wide:
        """`field` names the steps in errors."""

    def affine(self, affine: Affine, h: Wide, *, has_bias: bool = True) -> Wide:
        """A bias of variance 0 is still a parameter to train, unless there is none at all."""

    def convolve(self, affine: Affine, h: Wide, window: Window) -> Wide: ...

    def activate(self, activation: Activation, z: Wide) -> Wide: ...

    def normalise(self, h: Wide, eps: float) -> Wide: ...

    def pool(self, h: Wide, sizes: tuple[int, ...]) -> Wide:
        """The mean over windows that have these lengths along the axes."""

    def flatten(self, h: Wide) -> Wide: ...

    def attend(self, values: Wide, scale: float) -> Wide:
        """The values, averaged by the softmax of `scale` times their own covariance between positions."""

    def add(self, skip: Wide, branch: Wide, scales: tuple[float, float], start: Wide) -> Wide:
        """The scaled sum of two paths from `start`."""

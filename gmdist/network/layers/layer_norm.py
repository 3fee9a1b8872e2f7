"""Layer normalisation, from arXiv:1607.06450."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gmdist.errors import finite_number
from gmdist.network.layers.base import Layer, Shape, mean_along

if TYPE_CHECKING:
    from torch import Tensor

    from gmdist.network.limit import Limit, Wide
    from gmdist.network.run import Run


@dataclass(frozen=True)
class LayerNorm(Layer):
    """(h − mean) / √(variance + eps) over the channels at each position, as in torch, with no gain and no shift.

    Parameters
    ----------
    eps : float
        The default matters only to a layer that is constant. Torch's own is 1e-5.

    Examples
    --------
    >>> import gmdist
    >>> net = gmdist.Network(layers=[gmdist.layers.Dense(5), gmdist.layers.LayerNorm()])
    >>> gmdist.sample(net, 3).output.std("unit").values.round(5).ravel()
    array([1., 1., 1.])
    """

    kind = "layer_norm"
    growth = 0

    eps: float = 1e-12

    def __post_init__(self) -> None:
        self._set(eps=finite_number("eps", self.eps))

    def forward(self, h: Tensor, shape: Shape, run: Run) -> Tensor:
        # Equal channels then give exact zeros. The rounding of their mean would be blown up by so small an eps.
        shifted = h - h[:, :, :1]
        centred = run.cancelled(shifted - mean_along(shifted, 2), h)
        return centred * (mean_along(centred.square(), 2) + self.eps).rsqrt()

    def limit(self, h: Wide, shape: Shape, wide: Limit) -> Wide:
        return wide.normalise(h, self.eps)

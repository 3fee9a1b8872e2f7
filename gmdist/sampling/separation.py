"""How far apart the inputs are in each layer, which decides the precision and keeps equal inputs equal.

An input's *gap* is its distance to the nearest earlier input, relative to its size. The size counts the bias that is
about to be added, since that is what a difference is rounded against. At a gap of zero the input is a *twin* of
that *partner*. A twin's values are copied from its partner's, because a QR factor or a BLAS call rounds two equal
columns differently, and a chaotic network would amplify that until they were unrelated.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Layer
from gmdist.network.inputs import Inputs
from gmdist.sampling.backends import FAR, Backend, Nearest
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.record import Loss

_EPSILON = sys.float_info.epsilon
#: A gap below `FAR` keeps under four digits in float32, so float64 takes over. One that falls below this before it
#: is seen has too few digits left to go on from.
_RUINED_IN_FLOAT32 = 1e-5
#: A lost gap that grows past this has made rounding larger than an output's own error.
_AMPLIFIED = 1e-6
#: A loss in fewer of a block's networks than this is a rare accident, which moves no probability by more.
_NOTABLE_SHARE = 0.01


class NeedsFloat64(Exception):
    """Float32 has already lost something, so the block must start again."""


def _least_gap(layer: Layer) -> float:
    """The smallest gap of which float64 keeps about a digit. The rounding of a sum grows as the root of its length."""
    return _EPSILON * (8 + math.sqrt(min(layer.fan_in, 2**14)))


def _is_odd(ensemble: Ensemble) -> bool:
    return ensemble.network.nonlinearity.odd and not ensemble.network.bias_variance


class InputRelations(NamedTuple):
    """What is known of the inputs before any network is drawn. Tensors are (input, 1)."""

    nearest: Nearest
    #: The same, but that any multiple of an input is its twin if the network scales with its input.
    twins: Nearest
    #: Distinct inputs that float64 cannot tell apart.
    lost: Tensor
    need_float64: bool


@lru_cache(maxsize=4)
def input_relations(ensemble: Ensemble) -> InputRelations:
    network, first, host = ensemble.network, ensemble.layers[0], Backend(torch.device("cpu"))
    x = torch.tensor(ensemble.inputs.rows).T[..., None]
    offset = first.bias_variance / first.weight_variance
    # Inputs that differ by less than rounding would part by rounding alone, so they count as twins, and as lost.
    nearest = host.nearest(x, host.squared_norms(x), offset, signed=_is_odd(ensemble), tie=_EPSILON / 4)
    close = (nearest.gaps < FAR) & _from_partners(x[..., 0].T, nearest).any(1, keepdim=True)
    twins, lost = nearest, close & (nearest.gaps < _least_gap(first))
    if network.nonlinearity.sides is not None and not network.bias_variance:  # only directions matter
        peaks = x.gather(0, x.abs().argmax(0, keepdim=True))[0]
        directions = x / torch.where(peaks == 0, 1, peaks)
        turned = host.nearest(directions, host.squared_norms(directions), 0.0, signed=True, tie=2 * _EPSILON)
        close |= (turned.gaps > 0) & (turned.gaps < FAR)
        ratios = (peaks / peaks.gather(0, turned.partners.long())).nan_to_num(1, 0, 0)  # two zero inputs are equal
        twins = turned._replace(factors=turned.factors * ratios)
    return InputRelations(nearest, twins, lost, bool(close.any()) or _stay_dependent(ensemble, x[..., 0]))


def _from_partners(rows: Tensor, nearest: Nearest) -> Tensor:
    """Each input less its partner, or plus it if they are opposite, over (input, feature)."""
    partners = rows[nearest.partners[:, 0].long()]
    opposite = (nearest.factors <= 0) & ((rows * partners).sum(1, keepdim=True) < 0)
    return rows - torch.where(opposite, -partners, partners)


def _stay_dependent(ensemble: Ensemble, x: Tensor) -> bool:
    """Whether the outputs obey a linear relation, which float32's rounding would blur."""
    network, phi = ensemble.network, ensemble.network.nonlinearity
    if not phi.homogeneous:
        return False
    if phi.odd:  # a linear network
        rank = min(int(torch.linalg.matrix_rank(x, rtol=FAR)), *network.widths)
        return rank + bool(network.bias_variance) < ensemble.inputs.count
    return min(network.widths) == 1 and not network.bias_variance


@lru_cache(maxsize=4)
def with_lost_inputs_apart(ensemble: Ensemble) -> Ensemble:
    """The same, with each lost input moved just far enough from its partner to be followed through the layers."""
    relations, rows, first = input_relations(ensemble), torch.tensor(ensemble.inputs.rows), ensemble.layers[0]
    away = _from_partners(rows, relations.nearest)
    sizes = rows.square().sum(1, keepdim=True) + first.bias_variance / first.weight_variance
    moved = rows + away / away.abs().amax(1, keepdim=True) * sizes.sqrt() * _least_gap(first)
    return replace(ensemble, inputs=Inputs(moved.where(relations.lost, rows).numpy()))


def copy_related_inputs(ensemble: Ensemble, variables: dict[str, np.ndarray]) -> None:
    """Give each input that repeats an earlier one, up to a symmetry of the network, exactly that one's values."""
    phi, twins = ensemble.network.nonlinearity, input_relations(ensemble).twins
    for j, factor in enumerate(twins.factors[:, 0].tolist()):
        scales_through = phi.homogeneous and (factor > 0 or phi.odd)
        if factor == 1 or (factor == -1 and phi.odd) or (factor and scales_through):
            for name, values in variables.items():
                degree = {"output": 1, "preactivation": 1, "readout_pair": 0}.get(name, 2)  # the rest are variances
                copied = values[:, int(twins.partners[j])]
                for _ in range(degree):  # the factor's square could overflow
                    copied = copied * factor
                values[:, j] = np.where(np.isnan(values[:, j]), np.nan, copied)  # a spoilt output stays marked


class Separations:
    """Follows the gaps of one block of networks from layer to layer. Tensors are (input, network)."""

    def __init__(self, ensemble: Ensemble, backend: Backend, networks: int, lost: Tensor) -> None:
        def in_every_network(values: Tensor) -> Tensor:
            return values.to(backend.device).expand(-1, networks)

        relations, phi = input_relations(ensemble), ensemble.network.nonlinearity
        self._backend, self._signed = backend, _is_odd(ensemble)
        self._gaps = in_every_network(relations.nearest.gaps)
        #: Of the layer that was last read, if it has any.
        self.twins: Nearest | None = None
        if (twins := relations.twins).has_twins:
            self.twins = twins._replace(
                partners=in_every_network(twins.partners), factors=in_every_network(twins.factors)
            )
        #: One more than the partner that each input was first confused with, or 0.
        self._lost_to = in_every_network((relations.nearest.partners + 1) * lost) if lost.any() else None
        self._amplified: Tensor | None = None
        # Sums of ± terms can be equal and still round differently.
        self._tie = 4 * _EPSILON * ensemble.drops_ties
        #: Whether distinct inputs can become exactly equal, as in ReLU's flat part, and not only through rounding.
        self._can_merge = phi.sides is not None or ensemble.drops_ties
        #: Nothing is known of a user's activation, so float32's merging is distrusted and float64's believed.
        self._cannot_merge = phi.smooth and not self._can_merge
        self._norms: Tensor
        self._offset: float

    def measure(self, layer: Layer, h: Tensor, norms: Tensor) -> bool:
        """Read the first tile of a hidden layer, which stands for the rest. Returns whether it needs float64."""
        self._norms, self._offset = norms, layer.bias_variance / layer.weight_variance * len(h) / layer.fan_in
        nearest, before = self._find_nearest(h), self._gaps
        gaps = self._gaps = nearest.gaps
        self.twins = nearest if nearest.has_twins else None
        if h.dtype == torch.float32:
            rounded_together = nearest.has_twins and not self._can_merge and ((gaps == 0) & (before > 0)).any()
            if rounded_together or nearest.least_gap < _RUINED_IN_FLOAT32:
                raise NeedsFloat64
            return nearest.least_gap < FAR
        if self._lost_to is not None:
            grown = (self._lost_to > 0) & (gaps > _AMPLIFIED)
            self._amplified = grown if self._amplified is None else self._amplified | grown
        if nearest.least_gap < _least_gap(layer) or (nearest.has_twins and self._cannot_merge):
            lost = (gaps < _least_gap(layer)) & ((before if self._cannot_merge else gaps) > 0)
            found = (nearest.partners + 1) * lost
            self._lost_to = found if self._lost_to is None else self._lost_to.where(self._lost_to > 0, found)
        return True

    def confirm_twins(self, h: Tensor) -> None:
        """Read a later tile. Twins must agree in every one."""
        if self.twins is None:
            return
        # One more unit, on which exactly the twins so far agree, keeps all other pairs apart.
        partners, signs = self.twins.partners, self.twins.factors
        own = torch.arange(1, len(signs) + 1, device=signs.device)[:, None]
        size = (self._norms.amax(0) + self._offset).sqrt().clamp(min=1e-13)
        labels = torch.where(signs == 0, own, (partners + 1) * signs) * size
        self.twins = self._find_nearest(torch.cat([labels[None].to(h.dtype), h]))
        self._gaps = self.twins.gaps.where(signs != 0, self._gaps)

    def amplified(self) -> np.ndarray:
        """Where later layers amplified the rounding that replaced a difference."""
        return np.zeros(self._gaps.shape, bool) if self._amplified is None else self._amplified.cpu().numpy()

    def loss(self, amplified_elsewhere: Callable[[], np.ndarray] | None = None) -> Loss | None:
        """What float64 has lost in a notable share of the networks.

        Given `amplified` of some fixed networks, those decide whether amplification is notable, and not this block.
        """
        if self._lost_to is None:
            return None
        lost_to = self._lost_to.long().cpu().numpy()
        notable = np.flatnonzero((lost_to > 0).mean(axis=1) > _NOTABLE_SHARE)
        wrong = self.amplified()
        judged = amplified_elsewhere() if amplified_elsewhere and wrong.any() else wrong
        wrong &= judged.mean(axis=1, keepdims=True) > _NOTABLE_SHARE
        if wrong.any():
            notable = np.flatnonzero(wrong.any(axis=1))
        pairs = [(int(np.bincount(lost_to[j])[1:].argmax()), int(j)) for j in notable]
        return Loss(pairs, wrong) if pairs else None

    def _find_nearest(self, h: Tensor) -> Nearest:
        return self._backend.nearest(h, self._norms, self._offset, signed=self._signed, tie=self._tie)

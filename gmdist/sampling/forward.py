"""One block of networks, layer by layer, and the variables that are kept of each."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gmdist.sampling.affine import AffineMap, Purpose, thin_factor
from gmdist.sampling.backends import Backend, Nearest
from gmdist.sampling.blocks import card_block_size, factors_first
from gmdist.sampling.cpu_backend import FusedCpu
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.probe import slopes_for
from gmdist.sampling.record import FLOAT32_NORMS, TIE, Trace
from gmdist.sampling.separation import NeedsFloat64, Separations, input_relations, with_lost_inputs_apart
from gmdist.theory.mixing import has_exact_mixing, needs_fourth_powers

#: On a card, the first this many networks decide for all whether amplified rounding is more than a rare accident.
_JUDGING_NETWORKS = 1000


def backend_for(device: str) -> Backend:
    if device.startswith("cuda") and find_spec("triton"):
        from gmdist.sampling.cuda_backend import FusedCuda

        return FusedCuda(torch.device(device))
    return FusedCpu() if device == "cpu" else Backend(torch.device(device))


@torch.inference_mode()
def forward(ensemble: Ensemble, backend: Backend, networks: range) -> Trace:
    """Float32, as in torch's own layers, for as long as that loses nothing; otherwise, and on a card, float64."""
    relations = input_relations(ensemble) if ensemble.inputs.count > 1 else None

    def run(drawn: Ensemble, dtype: torch.dtype) -> Trace:
        if relations is None:
            return _forward(drawn, backend, networks, dtype, None)
        separations = Separations(drawn, backend, len(networks), relations.lost)
        trace = _forward(drawn, backend, networks, dtype, separations)
        judge = partial(_amplified_in_first_networks, drawn, backend, relations.lost)
        trace.loss = separations.loss(judge if backend.by_index else None)
        return trace

    if ensemble.suits_float32 and not backend.by_index and not (relations and relations.need_float64):
        with suppress(NeedsFloat64):
            return run(ensemble, torch.float32)
    trace = run(ensemble, torch.float64)
    if relations and relations.lost.any():
        # Such inputs merge in the first layer, which hides whether their true difference would have grown.
        loss = run(with_lost_inputs_apart(ensemble), torch.float64).loss
        if loss is not None and loss.wrong.any():
            if backend.by_index and trace.loss:  # a network's own mark stays, whatever is drawn beside it
                loss = loss._replace(wrong=loss.wrong | trace.loss.wrong)
            trace.loss = loss
    return trace


@lru_cache(maxsize=2)
def _amplified_in_first_networks(ensemble: Ensemble, backend: Backend, lost: Tensor) -> np.ndarray:
    size, parts = card_block_size(ensemble), []
    for start in range(0, _JUDGING_NETWORKS, size):
        networks = range(start, min(start + size, _JUDGING_NETWORKS))
        separations = Separations(ensemble, backend, len(networks), lost)
        _forward(ensemble, backend, networks, torch.float64, separations)
        parts.append(separations.amplified())
    return np.concatenate(parts, axis=1)


#: Some units of a layer, and their Σh².
_Tile = tuple[Tensor, Tensor]


class _Incoming:
    """A layer's tiles, which are summed as they pass."""

    def __init__(
        self, tiles: Iterable[_Tile], backend: Backend, separations: Separations | None, *, fourth_powers: bool
    ) -> None:
        self._rest, self._backend, self._fourth_powers = iter(tiles), backend, fourth_powers
        self._separations = separations
        #: `norm` is Σh² of the tiles so far, which is the first one until the rest are read.
        self.first, self.norm = next(self._rest)
        self.fourth: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor]:
        for number, (h, norm) in enumerate(chain([(self.first, self.norm)], self._rest)):
            if number:
                self.norm = self.norm + norm
                if self._separations:
                    self._separations.confirm_twins(h)
            if self._fourth_powers:
                root = self._backend.root_fourths(h, norm)
                self.fourth = root if self.fourth is None else torch.hypot(self.fourth, root)
            yield h


def _forward(
    ensemble: Ensemble, backend: Backend, networks: range, dtype: torch.dtype, separations: Separations | None
) -> Trace:
    network, layers = ensemble.network, ensemble.layers
    last, ties = network.depth - 1, ensemble.drops_ties
    trace = Trace(ensemble)
    tiles = _input_tiles(AffineMap(ensemble, backend, networks, 0, layers[0], dtype))
    for index, layer in enumerate(layers):
        fourth_powers = (index == last and needs_fourth_powers(network)) or (
            index > last and not network.weight_law.independent
        )
        hidden = separations if index else None  # the inputs themselves were compared beforehand
        incoming = _Incoming(tiles, backend, hidden, fourth_powers=fourth_powers)
        # Going on from here, and not starting again, keeps the choice from depending on what is yet to be drawn.
        if hidden and hidden.measure(layer, incoming.first, incoming.norm):
            dtype = torch.float64
        drawn = replace(layer, width=ensemble.probe_units) if index == last else layer
        z_tiles = _apply(AffineMap(ensemble, backend, networks, index, drawn, dtype), incoming)
        in_range = ensemble.moderate and not backend.by_index and not backend.any_outside(incoming.norm, *FLOAT32_NORMS)
        if incoming.first.dtype == torch.float32 and not in_range:
            raise NeedsFloat64
        if index >= last or not in_range:
            fourth = None if incoming.fourth is None else _kept(incoming.fourth, backend)
            trace.enter(index, _kept(incoming.norm, backend), fourth, checked=in_range)
        probed = index == last and not has_exact_mixing(network)
        q = layer.weight_variance * incoming.norm + layer.bias_variance if probed or ties else None
        if q is not None and ties:
            z_tiles = map(partial(backend.drop_ties, least_square=TIE * q), z_tiles)
        twins = separations.twins if separations else None
        if twins:
            z_tiles = map(partial(backend.copy_twins, twins=twins), z_tiles)
        if index > last:
            trace.output = _kept(next(iter(z_tiles))[0], backend)
        else:
            tiles = _activations(z_tiles, layer.width, trace, backend, q if probed else None, twins)
    if backend.by_index:
        _download(trace)
    return trace


def _apply(affine: AffineMap, incoming: _Incoming) -> Iterable[Tensor]:
    """Choose the layer's method. `incoming` has been read to its end when this returns."""
    law = affine.ensemble.network.weight_law
    if not law.rotation_invariant or (law.independent and not factors_first(affine.ensemble, affine.layer)):
        return affine.independent(incoming)
    inputs, layer = affine.ensemble.inputs.count, affine.layer
    if affine.ensemble.holds_whole(layer):
        h, *rest = incoming
        h = torch.cat([h, *rest]) if rest else h
        return affine.held_orthogonal(thin_factor([h], affine.backend) if 2 * inputs < min(len(h), layer.width) else h)
    if inputs == 1:
        for _ in incoming:
            pass
        factor = incoming.norm.sqrt()[None]
    else:
        factor = thin_factor(incoming, affine.backend)
    return affine.gaussian(factor) if law.independent else affine.orthogonal(factor)


def _input_tiles(first: AffineMap) -> Iterable[_Tile]:
    ensemble, backend = first.ensemble, first.backend
    tiles: Iterable[Tensor]
    if ensemble.inputs.rows is None:
        tiles = [first.normals(1, Purpose.INPUT)]
    else:
        columns = torch.tensor(ensemble.inputs.rows.T)
        if ensemble.network.weight_law.rotation_invariant:  # the same for every network, so factor it once
            columns = torch.linalg.qr(columns, mode="r").R
        parts = columns.to(backend.device, first.dtype)[..., None].split(ensemble.tile)
        tiles = (part.expand(-1, -1, len(first.networks)).contiguous() for part in parts)
    return ((h, backend.squared_norms(h)) for h in tiles)


def _activations(
    z_tiles: Iterable[Tensor],
    width: int,
    trace: Trace,
    backend: Backend,
    probed_q: Tensor | None,
    twins: Nearest | None,
) -> Iterator[_Tile]:
    network = trace.ensemble.network
    for number, z in enumerate(z_tiles):
        if number == 0 and trace.ensemble.by_layer:
            trace.preactivations.append(_kept(z[0].clone(), backend))
        h, norms = backend.activate_with_norms(network.nonlinearity, z, width, twins)
        if probed_q is not None:
            probe = backend.probe(network.nonlinearity, z, h, probed_q, slopes_for(network))
            trace.probe = probe if trace.probe is None else trace.probe.merged(probe)
        yield h[:width], norms  # units past the width exist only for the probe


def _kept(values: Tensor, backend: Backend) -> Any:
    """For the trace. A card's stay there until `_download`."""
    return values if backend.by_index else values.cpu().numpy()


def _download(trace: Trace) -> None:
    """Replace every tensor of the trace by an array, in one copy."""
    tensors = [each for each in tree_leaves(vars(trace)) if isinstance(each, Tensor)]
    arrays = iter(torch.stack(tensors).cpu().numpy())
    vars(trace).update(
        tree_map_only(Tensor, lambda old: next(arrays) if old.is_floating_point() else next(arrays) > 0, vars(trace))
    )

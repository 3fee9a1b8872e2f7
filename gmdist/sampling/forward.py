"""One block of networks, layer by layer, and the variables that are kept of each."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from gmdist.sampling.affine import AffineMap, Purpose, thin_factor
from gmdist.sampling.backends import Backend, Nearest
from gmdist.sampling.blocks import factors_first
from gmdist.sampling.cpu_backend import FusedCpu
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.probe import slopes_for
from gmdist.sampling.record import FLOAT32_NORMS, TIE, Trace
from gmdist.sampling.separation import NeedsFloat64, Separations, input_relations, with_lost_inputs_apart
from gmdist.theory.mixing import has_exact_mixing, needs_fourth_powers


def backend_for(device: str) -> Backend:
    if device.startswith("cuda") and find_spec("triton"):
        from gmdist.sampling.triton_layer import FusedCuda

        return FusedCuda(torch.device(device))
    return FusedCpu() if device == "cpu" else Backend(torch.device(device))


@torch.inference_mode()
def forward(ensemble: Ensemble, backend: Backend, networks: range) -> Trace:
    """Float32, as in torch's own layers, for as long as that loses nothing; otherwise float64."""
    relations = input_relations(ensemble) if ensemble.inputs.count > 1 else None

    def run(drawn: Ensemble, dtype: torch.dtype) -> Trace:
        separations = None if relations is None else Separations(drawn, backend, len(networks), relations.lost)
        return _forward(drawn, backend, networks, dtype, separations)

    if ensemble.suits_float32 and not (relations and relations.need_float64):
        with suppress(NeedsFloat64):
            return run(ensemble, torch.float32)
    trace = run(ensemble, torch.float64)
    if relations and relations.lost.any():
        # Such inputs merge in the first layer, which hides whether their true difference would have grown.
        loss = run(with_lost_inputs_apart(ensemble), torch.float64).loss
        if loss is not None and loss.wrong.any():
            trace.loss = loss
    return trace


class _Incoming:
    """A layer's tiles, which are summed as they pass."""

    def __init__(
        self, tiles: Iterable[Tensor], backend: Backend, separations: Separations | None, *, fourth_powers: bool
    ) -> None:
        self._rest, self._backend, self._fourth_powers = iter(tiles), backend, fourth_powers
        self._separations = separations
        self.first = next(self._rest)
        #: Σh² of the tiles so far, which is the first one until the rest are read.
        self.norm = backend.squared_norms(self.first)
        self.fourth: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor]:
        for number, h in enumerate(chain([self.first], self._rest)):
            norm = self._backend.squared_norms(h) if number else self.norm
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
        in_range = ensemble.moderate and not backend.any_outside(incoming.norm, *FLOAT32_NORMS)
        if incoming.first.dtype == torch.float32 and not in_range:
            raise NeedsFloat64
        if index >= last or not in_range:
            fourth = None if incoming.fourth is None else _host(incoming.fourth)
            trace.enter(index, _host(incoming.norm), fourth, checked=in_range)
        probed = index == last and not has_exact_mixing(network)
        q = layer.weight_variance * incoming.norm + layer.bias_variance if probed or ties else None
        if q is not None and ties:
            z_tiles = map(partial(backend.drop_ties, least_square=TIE * q), z_tiles)
        twins = separations.twins if separations else None
        if twins:
            z_tiles = map(partial(backend.copy_twins, twins=twins), z_tiles)
        if index > last:
            trace.output = _host(next(iter(z_tiles))[0])
        else:
            tiles = _activations(z_tiles, layer.width, trace, backend, q if probed else None, twins)
    trace.loss = separations.loss() if separations else None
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


def _input_tiles(first: AffineMap) -> Iterable[Tensor]:
    ensemble = first.ensemble
    if ensemble.inputs.rows is None:
        return [first.normals(1, Purpose.INPUT)]
    columns = torch.tensor(ensemble.inputs.rows.T, device=first.backend.device)[..., None]
    if ensemble.network.weight_law.rotation_invariant:  # the same for every network, so factor it once
        columns = torch.linalg.qr(columns[..., 0], mode="r").R[..., None]
    return (
        part.to(first.dtype).expand(-1, -1, len(first.networks)).contiguous() for part in columns.split(ensemble.tile)
    )


def _activations(
    z_tiles: Iterable[Tensor],
    width: int,
    trace: Trace,
    backend: Backend,
    probed_q: Tensor | None,
    twins: Nearest | None,
) -> Iterator[Tensor]:
    network = trace.ensemble.network
    for number, z in enumerate(z_tiles):
        if number == 0 and trace.ensemble.by_layer:
            trace.preactivations.append(_host(z[0].clone()))
        h = backend.activate(network.nonlinearity, z)
        if twins and network.nonlinearity.sides is None:  # torch may round the end of an array in another way
            h = backend.copy_twins(h, twins)
        if probed_q is not None:
            probe = backend.probe(network.nonlinearity, z, h, probed_q, slopes_for(network))
            trace.probe = probe if trace.probe is None else trace.probe.merged(probe)
        yield h[:width]  # units past the width exist only for the probe


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()

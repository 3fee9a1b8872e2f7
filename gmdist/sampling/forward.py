"""One block of networks, layer by layer, and the variables that are kept of each."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from gmdist.sampling.affine import AffineMap, Purpose, thin_factor
from gmdist.sampling.backends import Backend
from gmdist.sampling.blocks import factors_first
from gmdist.sampling.cpu_backend import FusedCpu
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.probe import slopes_for
from gmdist.sampling.record import FLOAT32_NORMS, TIE, Trace
from gmdist.theory.mixing import has_exact_mixing, needs_fourth_powers


class _NeedsFloat64(Exception):
    pass


def backend_for(device: str) -> Backend:
    if device.startswith("cuda") and find_spec("triton"):
        from gmdist.sampling.triton_layer import FusedCuda

        return FusedCuda(torch.device(device))
    return FusedCpu() if device == "cpu" else Backend(torch.device(device))


@torch.inference_mode()
def forward(ensemble: Ensemble, backend: Backend, networks: range) -> Trace:
    """Float32, as in torch's own layers, for as long as that loses nothing; otherwise float64."""
    if ensemble.suits_float32:
        with suppress(_NeedsFloat64):
            return _forward(ensemble, backend, networks, torch.float32)
    return _forward(ensemble, backend, networks, torch.float64)


class _Incoming:
    """A layer's tiles, which are summed as they pass."""

    def __init__(self, tiles: Iterable[Tensor], backend: Backend, *, fourth_powers: bool) -> None:
        self._tiles, self._backend, self._fourth_powers = tiles, backend, fourth_powers
        self.norm: Tensor
        self.fourth: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor]:
        for number, h in enumerate(self._tiles):
            norm = self._backend.squared_norms(h)
            self.norm = self.norm + norm if number else norm
            if self._fourth_powers:
                root = self._backend.root_fourths(h, norm)
                self.fourth = root if self.fourth is None else torch.hypot(self.fourth, root)
            yield h


def _forward(ensemble: Ensemble, backend: Backend, networks: range, dtype: torch.dtype) -> Trace:
    network, layers = ensemble.network, ensemble.layers
    last, ties = network.depth - 1, ensemble.drops_ties
    trace = Trace(ensemble)
    tiles = _input_tiles(AffineMap(ensemble, backend, networks, 0, layers[0], dtype))
    for index, layer in enumerate(layers):
        fourth_powers = (index == last and needs_fourth_powers(network)) or (
            index > last and not network.weight_law.independent
        )
        incoming = _Incoming(tiles, backend, fourth_powers=fourth_powers)
        drawn = replace(layer, width=ensemble.probe_units) if index == last else layer
        z_tiles = _apply(AffineMap(ensemble, backend, networks, index, drawn, dtype), incoming)
        in_range = ensemble.moderate and not backend.any_outside(incoming.norm, *FLOAT32_NORMS)
        if dtype == torch.float32 and not in_range:
            raise _NeedsFloat64
        if index >= last or not in_range:
            fourth = None if incoming.fourth is None else _host(incoming.fourth)
            trace.enter(index, _host(incoming.norm), fourth, checked=in_range)
        probed = index == last and not has_exact_mixing(network)
        q = layer.weight_variance * incoming.norm + layer.bias_variance if probed or ties else None
        if q is not None and ties:
            z_tiles = map(partial(backend.drop_ties, least_square=TIE * q), z_tiles)
        if index > last:
            trace.output = _host(next(iter(z_tiles))[0])
        else:
            tiles = _activations(z_tiles, layer.width, trace, backend, q if probed else None)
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
    z_tiles: Iterable[Tensor], width: int, trace: Trace, backend: Backend, probed_q: Tensor | None
) -> Iterator[Tensor]:
    network = trace.ensemble.network
    for number, z in enumerate(z_tiles):
        if number == 0 and trace.ensemble.by_layer:
            trace.preactivations.append(_host(z[0].clone()))
        h = backend.activate(network.nonlinearity, z)
        if probed_q is not None:
            probe = backend.probe(network.nonlinearity, z, h, probed_q, slopes_for(network))
            trace.probe = probe if trace.probe is None else trace.probe.merged(probe)
        yield h[:width]  # units past the width exist only for the probe


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()

"""Where each cell's draws lie in a store, and how that grows. Coordinates only ever grow at the end."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.stats.reduction import GROUP
from gmdist.sweep.experiment import ArraySpec, Needs
from gmdist.sweep.grid import Axes, Point, check_size
from gmdist.sweep.request import Request

FORMAT = 1
#: The most float64 values in a chunk, and in what a task holds of one array.
MAX_CHUNK_VALUES = 2**20
_CHUNK_SECONDS = 2.0
_MIN_MEAN_CHUNK_SECONDS = 0.02
_ROOM_TO_GROW = 2000


@dataclass(frozen=True)
class Geometry:
    """What a task needs to find a chunk. Cells are numbered in C order over `axes`."""

    axes: Axes
    chunk_length: int
    arrays: dict[str, ArraySpec]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def index(self, cell: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(cell, self.shape)))

    def point(self, cell: int) -> Point:
        return {name: values[i] for (name, values), i in zip(self.axes.items(), self.index(cell), strict=True)}

    def key(self, name: str, cell: int, chunk: int) -> str:
        parts = (*self.index(cell), chunk, *[0] * len(self.arrays[name].shape))
        return f"samples/{name}/c.{'.'.join(map(str, parts))}"

    def chunk_bytes(self, name: str) -> int:
        return 8 * self.chunk_length * math.prod(self.arrays[name].shape) + 4  # with its checksum

    @cached_property
    def chunks_at_once(self) -> int:
        return max(1, 8 * MAX_CHUNK_VALUES // (max(map(self.chunk_bytes, self.arrays)) - 4))

    @cached_property
    def samples_at_once(self) -> int:
        """For a reduction. Whole groups, so that the chunk length changes no statistic."""
        whole_groups = math.lcm(self.chunk_length, GROUP)
        most = self.chunks_at_once * self.chunk_length
        return most // whole_groups * whole_groups or max(most // GROUP, 1) * GROUP

    def chunks(self, samples: Any) -> Any:
        return -(-samples // self.chunk_length)

    def coordinates(self) -> dict[str, np.ndarray]:
        return {
            name: np.array(values, object if isinstance(values[0], str) else None) for name, values in self.axes.items()
        }

    def cells_of(self, axes: Axes) -> np.ndarray:
        """The numbers of a smaller grid's cells, in that grid's own order."""
        strides = dict(zip(self.axes, self.strides, strict=True))
        cells = np.zeros((), np.int64)
        for name, values in axes.items():
            position = {value: i for i, value in enumerate(self.axes[name])}
            cells = np.add.outer(cells, strides[name] * np.array([position[value] for value in values]))
        return cells.ravel()


@dataclass(frozen=True)
class Layout:
    identity: dict[str, Any]
    geometry: Geometry
    #: For each cell, how many draws count.
    n_samples: np.ndarray
    #: For each cell, one bit for each array that it has.
    stored: np.ndarray
    #: Those of every cell's `Needs`.
    witnesses: dict[str, list[float]]

    def has(self, name: str) -> np.ndarray:
        return self.stored >> list(self.geometry.arrays).index(name) & 1 > 0

    def spec(self) -> dict[str, Any]:
        """The resolved spec of the whole store, as strict JSON."""
        grid = {name: sorted(values) for name, values in self.geometry.axes.items()}
        whole = {"samples": int(self.n_samples.max()), **self.identity, "grid": grid}
        return dict(json.loads(json.dumps(whole), parse_constant=lambda _: "inf"))

    def dumps(self) -> bytes:
        per_cell = {"n_samples": self.n_samples.tolist(), "stored": self.stored.tolist()}
        fields = {"gmdist_format": FORMAT, "identity": self.identity, **asdict(self.geometry), **per_cell}
        return json.dumps(fields | ({"witnesses": self.witnesses} if self.witnesses else {})).encode()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        arrays = {
            name: ArraySpec(tuple(dims), tuple(shape), text) for name, (dims, shape, text) in fields["arrays"].items()
        }
        geometry = Geometry(fields["axes"], fields["chunk_length"], arrays)
        return cls(
            fields["identity"],
            geometry,
            np.array(fields["n_samples"]),
            np.array(fields["stored"]),
            fields.get("witnesses", {}),
        )


def grown(old: Layout | None, request: Request) -> Layout:
    """A layout with room for the request. Each cell keeps its count of draws, which is 0 for a new one."""
    experiment = request.experiment
    identity = json.loads(json.dumps(experiment.identity))
    arrays: dict[str, ArraySpec] = {}
    for needs in request.needs:
        arrays |= {name: max(spec, arrays.get(name, spec)) for name, spec in needs.arrays.items()}
    if old is None:
        geometry = Geometry(experiment.axes, _chunk_length(request.needs, request.spec.samples, arrays), arrays)
    else:
        _refuse_contradiction(old, identity, experiment.axes, arrays)
        axes = {name: list(dict.fromkeys(values + experiment.axes[name])) for name, values in old.geometry.axes.items()}
        check_size(axes)
        new_arrays = {name: spec for name, spec in arrays.items() if name not in old.geometry.arrays}
        geometry = replace(old.geometry, axes=axes, arrays=old.geometry.arrays | new_arrays)
    n_samples, stored = np.zeros((2, math.prod(geometry.shape)), np.int64)
    if old is not None:
        kept = geometry.cells_of(old.geometry.axes)
        n_samples[kept], stored[kept] = old.n_samples, old.stored
    bits = {name: 1 << i for i, name in enumerate(geometry.arrays)}
    stored[geometry.cells_of(experiment.axes)] = [sum(map(bits.__getitem__, needs.arrays)) for needs in request.needs]
    return Layout(identity, geometry, n_samples, stored, _agreed_witnesses(old, request))


def _agreed_witnesses(old: Layout | None, request: Request) -> dict[str, list[float]]:
    known = old.witnesses if old else {}
    found = {name: values for each in request.needs for name, values in each.witnesses.items()}
    if old and known and found and not found.keys() & known.keys():  # every cell is new, so an old one is tried
        found |= request.experiment.cell(old.geometry.point(int(old.n_samples.argmax()))).needs.witnesses
    for name in found.keys() & known.keys():
        was, now = np.array(known[name]), np.array(found[name])
        # Another processor rounds differently.
        if was.shape != now.shape or not np.allclose(now, was, rtol=1e-3, atol=1e-4 * np.abs(was).mean()):
            raise GmdistError(
                f"{name} gives other values than when the store was drawn; restore its code, or choose another --store"
            )
    return found | known


def _chunk_length(needs: list[Needs], samples: int, arrays: dict[str, ArraySpec]) -> int:
    """Short enough that the costliest cell makes many tasks, long enough that the cheap ones make few files."""
    costs = [each.seconds_per_sample for each in needs]
    block = needs[int(np.argmax(costs))].block
    by_cost = max(_CHUNK_SECONDS / max(costs), _MIN_MEAN_CHUNK_SECONDS / float(np.mean(costs)), block)
    by_size = max(1, MAX_CHUNK_VALUES // max(math.prod(spec.shape) for spec in arrays.values()))
    longest = int(min(by_cost, by_size))
    if longest >= samples:
        return max(samples, min(longest, _ROOM_TO_GROW)) if block > 1 else samples
    unit = max(size for size in (1, *{each.block for each in needs}) if size <= longest)
    even = math.ceil(samples / math.ceil(samples / longest))
    return min(longest // unit, math.ceil(even / unit)) * unit


def _refuse_contradiction(old: Layout, identity: dict[str, Any], axes: Axes, arrays: dict[str, ArraySpec]) -> None:
    def described(grid: Axes, shapes: dict[str, ArraySpec]) -> dict[str, Any]:
        return {"grid": sorted(grid), "the stored shape": {name: spec.shape for name, spec in shapes.items()}}

    # A smaller array fits in the old one's chunks.
    fitting = {name: max(spec, arrays.get(name, spec)) for name, spec in old.geometry.arrays.items()}
    before = described(old.geometry.axes, old.geometry.arrays) | old.identity
    differences = _differences("", before, described(axes, fitting) | identity)
    for field, was, now in sorted(differences, key=lambda difference: difference[0].startswith("the")):
        raise GmdistError(
            f"{field}: the spec has {now!r:.60}, but the store was drawn with {was!r:.60}; "
            "restore it, or choose another --store"
        )


def _differences(field: str, was: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(f"{field}.{key}" if field else key, was.get(key), now.get(key))
    elif was != now:
        yield field, was, now

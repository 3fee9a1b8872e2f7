"""What a store says of itself: which networks its cells are, how many draws each has, and where they lie."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from gmdist.sweep.store.arrays import ArraySpec
from gmdist.sweep.store.geometry import Geometry, KeyStyle

FORMAT = 2


def digest(value: Any) -> str:
    """Of plain JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Layout:
    #: Tells this store from one that had its path before.
    store_id: str
    #: What fixes the draws of every cell alike: the seed, the inputs, a model's name.
    identity: dict[str, Any]
    #: The [network] table with its defaults spelt out. It describes the cells; `cell_digests` identify them.
    network: dict[str, Any]
    #: Of the user's own code: a digest of the source of each function, and values that it gave.
    fingerprints: dict[str, str]
    witnesses: dict[str, list[float]]
    geometry: Geometry
    #: For each cell, the digest of what fixes its own draws. Empty if no spec has asked for it.
    cell_digests: list[str]
    #: For each cell, how many draws count.
    n_samples: np.ndarray
    #: For each cell, one bit for each array that it has.
    stored: np.ndarray
    #: Each style of key and chunk length that the draws had before, as text.
    earlier_arrangements: list[str] = field(default_factory=list)
    #: The object that writers need; see `Objects`.
    permit: str = ""
    #: The format that the store is in. One of format 1 has no receipts yet.
    format: int = FORMAT

    def has(self, name: str) -> np.ndarray:
        return self.stored >> list(self.geometry.arrays).index(name) & 1 > 0

    def arrays_of(self, cell: int) -> list[str]:
        return [name for bit, name in enumerate(self.geometry.arrays) if self.stored[cell] >> bit & 1]

    def stamp(self, cell: int) -> str:
        """Names a cell's receipts. It follows from the store and the network, and not from the cell's place."""
        return digest([self.store_id, self.cell_digests[cell]])

    def dumps(self) -> bytes:
        fields = {"gmdist_format": self.format, **vars(self), "geometry": asdict(self.geometry)}
        del fields["format"]
        return json.dumps(fields | {"checksum": _checksum(fields)}, default=np.ndarray.tolist).encode()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        """Raises ValueError if they are not what `dumps` wrote."""
        fields = dict(fields)
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("the checksum does not match")
        del fields["gmdist_format"]
        where = fields["geometry"]
        fields["geometry"] = Geometry(
            where["axes"], where["chunk_length"], array_specs(where["arrays"]), KeyStyle(*where["key_style"])
        )
        fields["n_samples"], fields["stored"] = np.array(fields["n_samples"]), np.array(fields["stored"])
        return cls(**fields)


def _checksum(fields: dict[str, Any]) -> str:
    return digest(json.dumps(fields, default=np.ndarray.tolist))


def array_specs(arrays: dict[str, Any]) -> dict[str, ArraySpec]:
    return {name: _array_spec(*fields) for name, fields in arrays.items()}


def _array_spec(dims: list[str], shape: list[int], text: str, labels: Sequence[list[str]] = ()) -> ArraySpec:
    return ArraySpec(tuple(dims), tuple(shape), text, tuple(map(tuple, labels)))

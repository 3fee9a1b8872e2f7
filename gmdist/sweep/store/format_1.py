"""Stores of format 1, which gmdist 0.1.0 and 0.2.0 wrote.

They have no receipts, and know their networks only by the spec as it was typed. The migration adds files and changes
none, and the store is of format 1 until its next layout is written. So a kill at any moment leaves a whole store.
"""

import json
from typing import Any

import numpy as np

from gmdist.sweep.store.chunks import Chunks, Receipt
from gmdist.sweep.store.geometry import Geometry
from gmdist.sweep.store.inventory import Inventory
from gmdist.sweep.store.layout import Layout, array_specs, digest
from gmdist.sweep.store.objects import Objects
from gmdist.sweep.store.provenance import Span
from gmdist.sweep.store.rounds import Round

#: What a field that was left out meant to those releases.
_DEFAULTS = {"activation": "relu"}
_DEFAULTS_WITHOUT_INIT = {"weights": "normal", "biases": "normal", "weight_variance": 2.0, "bias_variance": 0.0}


def read_layout(fields: dict[str, Any]) -> Layout:
    """Its cells have no digests yet, since finding those can run the user's code."""
    identity = dict(fields["identity"])
    network = identity.pop("network", None)
    if network is not None:
        network = _DEFAULTS | ({} if "init" in network else _DEFAULTS_WITHOUT_INIT) | network
    if "record" in identity:
        identity["record"] = sorted(identity["record"])
    return Layout(
        store_id=digest(fields),
        identity=identity,
        network=network or {},
        fingerprints={},
        witnesses=fields.get("witnesses", {}),
        geometry=Geometry(fields["axes"], fields["chunk_length"], array_specs(fields["arrays"])),
        cell_digests=[""] * len(fields["n_samples"]),
        n_samples=np.array(fields["n_samples"]),
        stored=np.array(fields["stored"]),
        format=1,
    )


def write_receipts(objects: Objects, old: Layout, found: Inventory, published: Round) -> None:
    """Take the chunks at their word, since nothing else is known of them."""
    origin = {
        "device": "unrecorded",
        "versions": published.attributes.get("versions", {"gmdist": "0.2.0 or earlier"}),
        "note": "format 1 kept only the versions that ran last",
    }
    chunks = Chunks(objects, old)

    def adopt(place: tuple[int, int]) -> None:
        samples = old.geometry.samples(place[1])
        spans = [Span(samples.start, samples.stop, json.dumps(origin))]
        chunks.write_receipt(*place, Receipt(chunks.stated_checksums(*place), spans))

    objects.each(adopt, found.chunks())

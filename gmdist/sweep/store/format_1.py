"""Stores of format 1, which gmdist 0.1.0 and 0.2.0 wrote.

They have no receipts, and know their networks only by the spec as it was typed. The migration adds files and changes
none, and the store is of format 1 until its next layout is written. So a kill at any moment leaves a whole store.
"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gmdist.errors import GmdistError
from gmdist.sweep.store.chunks import Chunks, Receipt
from gmdist.sweep.store.geometry import Geometry
from gmdist.sweep.store.inventory import Inventory
from gmdist.sweep.store.layout import Layout, array_specs, digest
from gmdist.sweep.store.objects import Objects
from gmdist.sweep.store.provenance import Span
from gmdist.sweep.store.rounds import Round

if TYPE_CHECKING:
    from gmdist.sweep.experiments.base import Experiment

#: What a field that was left out meant to those releases.
_DEFAULTS = {"activation": "relu"}
_DEFAULTS_WITHOUT_INIT = {"weights": "normal", "biases": "normal", "weight_variance": 2.0, "bias_variance": 0.0}
#: How 0.1.0 ended its note of a model's inputs. A digest should have stood there.
_NO_DIGEST = "hexdigest()[:16]}"
_REPLAYED = 4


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


def with_cell_digests(old: Layout, experiment: "Experiment") -> Layout:
    """The digests that its own [network] table gives, by which the experiment's are then checked."""
    identity = dict(old.identity)
    if "inference" in identity:  # the training size is part of a cell
        identity["inference"] = dict(identity["inference"])
        shared = {"train_size": identity["inference"].pop("train_size")}
    else:
        shared = {}
    digests = [
        digest(experiment.cell_identity(shared | old.geometry.point(cell), old.network)) if count else ""
        for cell, count in enumerate(old.n_samples)
    ]
    return replace(old, identity=identity, cell_digests=digests)


def with_proven_inputs(objects: Objects, old: Layout, found: Inventory, experiment: "Experiment") -> Layout:
    """0.1.0 kept nothing of a model's inputs or code. If both give the stored draws again, they are the same."""
    noted, given = old.identity.get("inputs"), experiment.identity.get("inputs")
    if not (isinstance(noted, str) and noted.endswith(_NO_DIGEST) and isinstance(given, str)):
        return old
    if noted.rpartition(", ")[0] != given.rpartition(", ")[0]:  # the shapes
        return replace(old, identity=old.identity | {"inputs": noted.rpartition(", ")[0]})
    chunks, geometry = Chunks(objects, old), old.geometry
    for cell, chunk in found.chunks():
        key, samples = geometry.key("output", cell, chunk), geometry.samples(chunk)
        stored = chunks.read_array("output", key, len(samples), chunks.stated_checksums(cell, chunk)["output"])
        again = experiment.cell(geometry.point(cell)).draw(samples[:_REPLAYED], "cpu", 1)["output"]
        again = geometry.arrays["output"].padded(again)
        if stored is not None and not np.allclose(again, stored[:_REPLAYED], 1e-4, 1e-5 * np.nanmax(abs(again)), True):
            raise GmdistError(
                "model: with this code and these inputs, it does not give the draws that gmdist 0.1.0 stored; "
                "restore them, or choose another --store"
            )
    return replace(old, identity=old.identity | {"inputs": given})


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

"""What a store of format 1 left unsaid of its cells, which only the experiment that continues it can find."""

from dataclasses import replace

import numpy as np

from gmdist.errors import GmdistError
from gmdist.sweep.experiments.base import Experiment
from gmdist.sweep.store.chunks import Chunks
from gmdist.sweep.store.inventory import Inventory
from gmdist.sweep.store.layout import Layout, digest
from gmdist.sweep.store.objects import Objects

#: How 0.1.0 ended its note of a model's inputs. A digest should have stood there.
_NO_DIGEST = "hexdigest()[:16]}"
_REPLAYED = 4


def with_cell_digests(old: Layout, experiment: Experiment) -> Layout:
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


def with_proven_inputs(objects: Objects, old: Layout, found: Inventory, experiment: Experiment) -> Layout:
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

"""The Zarr metadata and small arrays that xarray reads, built in memory."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec

from gmdist.sweep.layout import Layout


def build_tree(layout: Layout, stats: xr.Dataset | None, attributes: dict[str, Any]) -> tuple[dict[str, bytes], bytes]:
    """Every object by its key, and a root that does not list the statistics."""
    tree: dict[str, Any] = {}
    memory = zarr.storage.MemoryStore(tree)
    with warnings.catch_warnings():
        # Consolidated metadata is not yet in Zarr 3's specification, but xarray warns without it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        root = zarr.create_group(memory, attributes=attributes)
        _describe_samples(root.create_group("samples", attributes=attributes), layout)
        zarr.consolidate_metadata(memory, "samples")
        zarr.consolidate_metadata(memory)
        bare_root = tree["zarr.json"].to_bytes()
        if stats is not None:
            _add_dataset(root, stats)
            zarr.consolidate_metadata(memory)
    return {key: value.to_bytes() for key, value in tree.items()}, bare_root


def read_tree(backend: Any) -> xr.Dataset:
    return xr.open_zarr(zarr.storage.ObjectStore(backend, read_only=True), chunks=None).load()


def _describe_samples(group: zarr.Group, layout: Layout) -> None:
    geometry = layout.geometry
    counts = (
        tuple(geometry.axes),
        layout.n_samples.reshape(geometry.shape),
        {"long_name": "number of draws that count"},
    )
    coords = {name: (name, values, {"long_name": name}) for name, values in geometry.coordinates().items()}
    for spec in geometry.arrays.values():
        for dim, size in zip(spec.dims, spec.shape, strict=True):
            coords[dim] = (dim, np.arange(size) + (dim == "layer"), {"long_name": dim})
    _add_dataset(group, xr.Dataset({"n_samples": counts}, coords))
    for name, spec in geometry.arrays.items():
        group.create_array(
            name,
            shape=(*geometry.shape, int(layout.n_samples.max()), *spec.shape),
            chunks=(*[1] * len(geometry.shape), geometry.chunk_length, *spec.shape),
            dtype="<f8",
            fill_value=np.nan,
            compressors=Crc32cCodec(),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=(*geometry.axes, "sample", *spec.dims),
            attributes={"long_name": spec.long_name},
        )


def _add_dataset(group: zarr.Group, dataset: xr.Dataset) -> None:
    """One chunk a variable, written even if it is all fill, so that it replaces the one before."""
    for name, variable in dataset.variables.items():
        values = variable.values
        extra = [
            str(other) for other in dataset[name].coords if other not in dataset.dims and name in dataset.data_vars
        ]
        array = group.create_array(
            str(name),
            shape=values.shape,
            chunks=values.shape,
            dtype=str if values.dtype.kind in "OUT" else values.dtype,
            fill_value=np.nan if values.dtype.kind == "f" else None,
            compressors=Crc32cCodec(),
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=variable.attrs | ({"coordinates": " ".join(extra)} if extra else {}),
            config={"write_empty_chunks": True},
        )
        array[...] = values

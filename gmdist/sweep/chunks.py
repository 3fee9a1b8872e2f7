"""Whole chunks of draws, in Zarr 3's `bytes` and `crc32c` codecs.

They go straight to the objects, because Zarr's own indexing costs ten times the write of a small chunk.
"""

import re
from dataclasses import dataclass

import google_crc32c
import numpy as np

from gmdist.sweep.layout import Geometry, Layout
from gmdist.sweep.objects import Objects


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


@dataclass(frozen=True)
class Chunks:
    objects: Objects
    geometry: Geometry

    def write(self, name: str, cell: int, chunk: int, values: np.ndarray) -> None:
        shape = (self.geometry.chunk_length, *self.geometry.arrays[name].shape)
        if values.shape != shape:  # a shallower network has fewer layers
            values = np.pad(
                values,
                [(0, full - own) for full, own in zip(shape, values.shape, strict=True)],
                constant_values=np.nan,
            )
        data = values.astype("<f8", copy=False).tobytes()
        self.objects.put(self.geometry.key(name, cell, chunk), data + _checksum(data))

    def read(self, name: str, cell: int, chunk: int) -> np.ndarray | None:
        """None when the chunk is missing, cut short or corrupt."""
        stored = self.objects.get(self.geometry.key(name, cell, chunk))
        if stored is None or len(stored) != self.geometry.chunk_bytes(name):
            return None
        data = bytes(memoryview(stored)[:-4])
        if _checksum(data) != memoryview(stored)[-4:]:
            return None
        return np.frombuffer(data, "<f8").reshape(-1, *self.geometry.arrays[name].shape)


def chunks_present(objects: Objects, layout: Layout) -> dict[int, np.ndarray]:
    """For each cell that has any, whether each of its chunks is there, in every array, at its full size."""
    geometry, strides = layout.geometry, layout.geometry.strides
    needed = sum(layout.has(name).astype(np.int8) for name in geometry.arrays)
    found: dict[int, bytearray] = {}
    for name, spec in geometry.arrays.items():
        key = re.compile(
            rf"samples/{re.escape(name)}/c((?:\.\d+){{{len(strides)}}})\.(\d+)(?:\.0){{{len(spec.shape)}}}"
        )
        size, has, cells = geometry.chunk_bytes(name), layout.has(name), dict[str, int]()
        for path, length in objects.sizes(f"samples/{name}"):
            if length != size or not (match := key.fullmatch(path)):
                continue
            if match[1] not in cells:
                index = [int(part) for part in match[1].split(".")[1:]]
                inside = all(i < n for i, n in zip(index, geometry.shape, strict=True))
                cells[match[1]] = sum(i * stride for i, stride in zip(index, strides, strict=True)) if inside else -1
            if (cell := cells[match[1]]) >= 0 and has[cell]:
                counts, chunk = found.setdefault(cell, bytearray()), int(match[2])
                counts.extend(bytes(max(0, chunk + 1 - len(counts))))
                counts[chunk] += 1
    return {cell: np.frombuffer(counts, np.int8) == np.asarray(needed)[cell] for cell, counts in found.items()}

"""The one reader of users' files of numbers: .npy, Zarr and CSV."""

from pathlib import Path
from typing import Any

import numpy as np

from gmdist.csv_table import read_csv_numbers
from gmdist.errors import GmdistError
from gmdist.files import reading


def read_numbers(path: Path) -> Any:
    """An array whose first axis is the rows. A .npy file is mapped and a Zarr array is lazy; neither is loaded."""
    with reading(path):
        if path.is_dir():
            return _zarr_array(path)
        return np.lib.format.open_memmap(path, mode="r") if path.suffix.lower() == ".npy" else read_csv_numbers(path)


def _zarr_array(path: Path) -> Any:
    import dask.array
    import zarr

    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        names = sorted(node.array_keys())
        if len(names) != 1:
            raise GmdistError(f"{path}: is a group of arrays ({', '.join(names[:5])}); name one, as {path / 'NAME'}")
        node = node[names[0]]
    return dask.array.from_zarr(node).squeeze()

"""A Dataset of statistics as a file for other programs."""

from pathlib import Path
from tempfile import TemporaryDirectory

import xarray as xr

from gmdist.errors import GmdistError

_SUFFIXES = (".csv", ".parquet", ".nc")


def export(stats: xr.Dataset, path: Path, *, replace: bool = False) -> list[str]:
    """Returns the variables that a table has no room for. The file appears whole or not at all."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise GmdistError(f"{path}: its ending names no format; use {', '.join(_SUFFIXES)}")
    if path.exists() and not replace:
        raise GmdistError(f"{path}: exists; choose another name, or add --force")
    rows = [*stats["n_samples"].dims, *(dim for dim in ("input", "unit", "layer") if dim in stats.dims)]
    if "chi" in stats:  # a phase diagram has a row for each point of its plane
        rows = list(stats["chi"].dims)
    left_out = [] if suffix == ".nc" else [str(name) for name, each in stats.items() if not set(each.dims) <= set(rows)]
    try:
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            if suffix == ".nc":
                text = {name: each.astype(object) for name, each in stats.variables.items() if each.dtype.kind == "T"}
                stats.assign(text).drop_encoding().to_netcdf(draft, engine="h5netcdf")
            else:
                _write_table(stats.drop_dims(set(stats.dims) - set(rows)), rows, draft, stats.attrs)
            draft.replace(path)
    except OSError as error:
        raise GmdistError(f"{path}: cannot be written ({error.strerror})") from None
    return left_out


def _write_table(stats: xr.Dataset, rows: list, path: Path, attributes: dict) -> None:
    stats = stats[sorted(stats.data_vars, key=str)]
    table = stats.to_dataframe(rows).reset_index() if rows else stats.expand_dims("row").to_dataframe()
    table.attrs = attributes
    if path.suffix.lower() == ".parquet":
        table.to_parquet(path, index=False)
        return
    for name in table.select_dtypes(exclude=["number", "bool"]):  # a spreadsheet would run these as formulas
        table[name] = table[name].astype(str).str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    table.to_csv(path, index=False)

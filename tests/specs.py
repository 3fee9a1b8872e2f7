"""Small specs, and ways to look at a store, shared by the tests of sweeps."""

import json
import subprocess
import sys

import xarray as xr

SMALL = {
    "samples": 500,
    "seed": 3,
    "network": {"widths": ["a", "b"], "weights": "uniform"},
    "grid": {"a": [5, 2], "b": [3, 7], "activation": ["tanh", "relu"]},
}


def toml(spec):
    def lines(table):
        return [
            f"{key} = {json.dumps(value).replace('Infinity', 'inf')}"
            for key, value in table.items()
            if not isinstance(value, dict)
        ]

    tables = [line for name, table in spec.items() if isinstance(table, dict) for line in (f"[{name}]", *lines(table))]
    return "\n".join([*lines(spec), *tables, ""])


def write_spec(folder, spec, name="sweep.toml"):
    (folder / name).write_text(toml(spec))
    return folder / name


def cli(*arguments, cwd=None, env=None, timeout=240):
    command = [sys.executable, "-m", "gmdist", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout, check=False)


def draws_of(store):
    return xr.open_zarr(store, group="samples").load()


def chunk_times(store):
    return {path: path.stat().st_mtime_ns for path in (store / "samples").glob("*/c.*") if path.stat().st_size > 1000}


def assert_same_store(store, expected):
    xr.testing.assert_equal(xr.open_zarr(store).load(), xr.open_zarr(expected).load())
    xr.testing.assert_equal(draws_of(store), draws_of(expected))


#: A few seconds of work in many tasks, so that there is a midway.
LONGER = {"samples": 20_000, "network": {"depth": 2, "weights": "uniform"}, "grid": {"width": [9, *range(500, 516)]}}


def has_chunks(store):
    return any(store.glob("samples/output/c.*"))

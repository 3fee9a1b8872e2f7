"""Which software and which kind of device drew each part of a store."""

import json
import platform
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import gmdist
from gmdist.sampling.identity import STREAM_VERSION
from gmdist.sweep.store.geometry import Geometry

_LIBRARIES = ("torch", "numba", "numpy", "scipy", "xarray", "zarr", "dask")


class Span(NamedTuple):
    """Consecutive draws of a cell, and their origin: a JSON object with a `device` and `versions`."""

    start: int
    stop: int
    origin: str


@cache
def versions() -> dict[str, str]:
    own = {"gmdist": gmdist.__version__, "python": platform.python_version()}
    return own | {name: version(name) for name in _LIBRARIES}


def origin_here(device: str) -> str:
    return json.dumps({"device": device.partition(":")[0], "stream_version": STREAM_VERSION, "versions": versions()})


def within(spans: Iterable[Span], samples: range) -> list[Span]:
    """The parts of consecutive spans that lie in a range. Neighbours of one origin become one span."""
    result: list[Span] = []
    for span in spans:
        start, stop = max(span.start, samples.start), min(span.stop, samples.stop)
        if start >= stop:
            continue
        if result and (result[-1].stop, result[-1].origin) == (start, span.origin):
            start = result.pop().start
        result.append(Span(start, stop, span.origin))
    return result


def origins(spans: Mapping[int, list[Span]], geometry: Geometry) -> list[dict[str, Any]]:
    """Each origin, with its number of draws. If there are several, `parts` says which those are."""
    cells: dict[str, dict[tuple[int, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(spans):
        for span in spans[cell]:
            cells[span.origin][span.start, span.stop].append(cell)
    records = []
    for origin, parts in sorted(cells.items()):
        record = json.loads(origin) | {"draws": sum((b - a) * len(each) for (a, b), each in parts.items())}
        if len(cells) > 1:
            record["parts"] = [
                {"samples": list(ends), "cells": [geometry.point(cell) for cell in each]}
                for ends, each in parts.items()
            ]
        records.append(record)
    return records


def versions_that_drew(records: list[dict[str, Any]]) -> dict[str, str]:
    """For each package, every version among these origins."""
    found: dict[str, set[str]] = defaultdict(set)
    for record in records:
        for package, number in record["versions"].items():
            found[package].add(number)
    return {package: ", ".join(sorted(numbers)) for package, numbers in found.items()}

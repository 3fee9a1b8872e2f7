"""Where what a spec asks for differs from what a store was drawn with, so that a refusal can name it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from gmdist.network.layers.base import KINDS
from gmdist.network.parameters import LAW_FIELDS


class Difference(NamedTuple):
    field: str
    was: Any
    now: Any


def differences(field: str, was: Any, now: Any) -> Iterator[Difference]:
    """Between two pieces of plain JSON, each at its deepest place."""
    if field == "network" and ("layers" in was or "layers" in now):
        yield from _of_layers("network.layers", _layer_tables(was), _layer_tables(now))
    elif isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from differences(f"{field}.{key}" if field else key, was.get(key), now.get(key))
    elif json.dumps(was, sort_keys=True) != json.dumps(now, sort_keys=True):
        yield Difference(field, was, now)


def _layer_tables(form: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of a network's canonical form. A dense chain's has none of its own."""
    if "layers" in form:
        return list(form["layers"])
    dense = {"layer": "dense"} | {field: form[field] for field in LAW_FIELDS}
    hidden = [each for width in form["widths"] for each in (dense | {"width": width}, {"layer": form["activation"]})]
    return [*hidden, dense | {"width": form.get("outputs", 1)}]


def _of_layers(field: str, was: Sequence[dict[str, Any]], now: Sequence[dict[str, Any]]) -> Iterator[Difference]:
    """Kinds come first: a layer that is added or removed shifts the others, whose fields then differ too."""
    kinds = ([table["layer"] for table in tables] for tables in (was, now))
    for place, (old_kind, new_kind) in enumerate(zip_longest(*kinds, fillvalue="no layer")):
        if old_kind != new_kind:
            yield Difference(f"{field}[{place}]", old_kind, new_kind)
            return
    for place, (old, new) in enumerate(zip(was, now, strict=True)):
        for key in old | new:
            default = _default(old["layer"], key)
            before, after, where = old.get(key, default), new.get(key, default), f"{field}[{place}].{key}"
            holds_layers = isinstance(before, list) or isinstance(after, list)
            yield from (_of_layers if holds_layers else differences)(where, before, after)


def _default(kind: str, key: str) -> Any:
    """What a canonical table means by leaving a field out."""
    return math.inf if key == "width" else getattr(KINDS.get(kind), key, None)

"""Layers from the tables and names that users write, and back to tables."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gmdist.errors import GmdistError, suggest
from gmdist.network import activations
from gmdist.network.layers.base import KINDS, Layer
from gmdist.network.names import find_name


def as_layers(field: str, value: Any, *, may_be_empty: bool = False) -> tuple[Layer, ...]:
    """An error starts with the place of its cause, such as `layers[2].branch[0].width`."""
    if not isinstance(value, list | tuple) or not (value or may_be_empty):
        raise GmdistError(f"{field}: must be a list of layers, such as ['relu', 'dense'], not {value!r:.60}")
    layers = []
    for place, each in enumerate(value):
        try:
            layers.append(_as_layer(each))
        except GmdistError as error:
            raise GmdistError(f"{field}[{place}].{error}") from None
    return tuple(layers)


def _as_layer(value: Any) -> Layer:
    if isinstance(value, Layer):
        return value
    fields = dict(value) if isinstance(value, Mapping) else {"layer": value}
    if "layer" not in fields:
        raise GmdistError(f"layer: missing; name the kind of layer, one of {', '.join(KINDS)} or an activation")
    name = fields.pop("layer")
    if isinstance(name, type) and issubclass(name, Layer):  # written without its brackets
        name = name.kind
    if kind := find_name(name, KINDS):
        record, own = KINDS[kind], dataclasses.fields(KINDS[kind])
    elif callable(name) or (isinstance(name, str) and (":" in name or find_name(name, activations.NAMES))):
        record, own = KINDS["activation"], ()
    else:
        raise GmdistError(f"layer: {name!r:.60} is unknown; {suggest(str(name), [*KINDS, *activations.NAMES])}")
    if kind and "(" in name:
        raise GmdistError(f"layer: {kind} takes nothing in brackets; write a table such as {{'layer': {kind!r}, ...}}")
    known = [each.name for each in own]
    for key in fields:
        if key not in known:
            raise GmdistError(f"{key}: unknown key; {suggest(str(key), known) if known else 'this layer takes none'}")
    for each in own:
        if each.default is dataclasses.MISSING and each.name not in fields:
            raise GmdistError(f"{each.name}: missing; add it")
    return record(**fields if kind else {"function": name})


def as_table(layer: Layer) -> dict[str, Any]:
    """Plain JSON that `as_layers` reads. A field at its default is left out, so that a new one changes no table."""
    if layer.kind == "activation":
        return {"layer": str(vars(layer)["function"] or layer.kind)}
    table: dict[str, Any] = {"layer": layer.kind}
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name)
        if value not in (field.default, math.inf):
            table[field.name] = [as_table(each) for each in value] if _holds_layers(value) else value
    return table


def _holds_layers(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, Layer) for each in value)


def outline(layers: Sequence[Layer], shared: Mapping[str, Any]) -> list[str]:
    """A line for each layer, with inner layers indented. Values that the Network has too are left out."""
    lines = []
    for place, layer in enumerate(layers):
        inner = {name: value for name, value in vars(layer).items() if value and _holds_layers(value)}
        (_, kind), *fields = as_table(layer).items()
        if getattr(layer, "width", None) == math.inf:
            fields.insert(0, ("width", math.inf))
        own = [f"{name}={value!r}" for name, value in fields if name not in inner and shared.get(name) != value]
        lines.append(f"[{place}] {kind}({', '.join(own)})" if own else f"[{place}] {kind}")
        for name, part in inner.items():
            lines += [f"    {name}{line}" if line[0] == "[" else f"    {line}" for line in outline(part, shared)]
    return lines

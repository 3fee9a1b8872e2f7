"""A spec's [network] table, and how a point of the grid fills in its fields."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gmdist.errors import GmdistError, suggest
from gmdist.network.activations import activation_name
from gmdist.network.layers.base import KINDS, Layer
from gmdist.network.layers.tables import as_layers
from gmdist.network.network import Network
from gmdist.network.parameters import LAW_FIELDS, checked_law_field, checked_width

NETWORK_FIELDS = tuple(inspect.signature(Network).parameters)
#: The fields that a default or an `init` can fill in.
_FILLED_IN = ("activation", *LAW_FIELDS)
#: The keys whose value may be an activation.
_ACTIVATION_KEYS = ("activation", "layer", "function")


class Entry(NamedTuple):
    """A single value of the table, at any depth."""

    #: The keys and indices that lead to it, such as ("layers", 1, "branch", 0, "width").
    path: tuple[Any, ...]
    value: Any

    @property
    def key(self) -> Any:
        """What it is a value of. Every list but `widths` holds layers, so a bare name in one is a "layer"."""
        if not isinstance(self.path[-1], int):
            return self.path[-1]
        return "widths" if self.path[0] == "widths" else "layer"

    @property
    def place(self) -> str:
        """As errors name it, such as `layers[1].branch[0].width`."""
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).removeprefix(".")

    def names_an_axis(self, axes: Mapping[str, Any]) -> bool:
        """A kind of layer stays one, so that an axis may be called `attention`."""
        is_a_name = isinstance(self.value, str) and self.value in axes
        return is_a_name and not (self.key == "layer" and self.value in KINDS)


def _mapped(node: Any, change: Callable[[Entry], Any], path: tuple[Any, ...] = ()) -> Any:
    """A table with `change(entry)` for each single value in it. Typed records become tables."""
    if isinstance(node, Layer):
        fields = [(each, getattr(node, each.name)) for each in dataclasses.fields(node)]
        node = {"layer": node.kind} | {each.name: value for each, value in fields if value != each.default}
    if isinstance(node, Mapping):
        return {key: _mapped(each, change, (*path, key)) for key, each in node.items()}
    if isinstance(node, list | tuple):
        return [_mapped(each, change, (*path, index)) for index, each in enumerate(node)]
    return change(Entry(path, node))


def entries(table: Mapping[str, Any]) -> list[Entry]:
    found: list[Entry] = []
    _mapped(table, found.append)
    return found


class NetworkTemplate:
    """A string that names an axis stands for its value; an axis may itself be a field.

    `fields` and `axes` hold each value as Network spells it, so `ReLU` and `relu`, or 1e3 and 1000, are one coordinate.
    """

    def __init__(
        self, table: Mapping[str, Any], axes: Mapping[str, list[Any]], other_axes: tuple[str, ...] = ()
    ) -> None:
        for key in table:
            if key not in NETWORK_FIELDS:
                raise GmdistError(f"network.{key}: unknown key; {suggest(key, NETWORK_FIELDS)}")
        if "layers" in axes:
            raise GmdistError("grid.layers: a whole list cannot be an axis; name axes inside network.layers")
        written = {field: value for field, value in table.items() if value is not None}
        #: For each axis, the first entry that takes its values.
        users = {each.value: each for each in reversed(entries(written)) if each.names_an_axis(axes)}
        for name in axes:
            if name not in users and name in NETWORK_FIELDS:
                if name in written:
                    raise GmdistError(f"grid.{name}: is also set in [network]; keep one of the two")
                written[name], users[name] = name, Entry((name,), name)
        spelling = _Spelling(written, axes)
        self.fields = _mapped(written, lambda each: each.value if each.names_an_axis(axes) else spelling.of(each))
        for name in axes:
            if name not in users and name not in other_axes:
                where = "layers" if "layers" in written else "widths"
                raise GmdistError(f"grid.{name}: this axis is unused; name it in network.{where}, or remove it")
        self.axes = {name: spelling.of_axis(users[name]) if name in users else list(axes[name]) for name in axes}

    def at(self, point: Mapping[str, Any]) -> Network:
        return Network(**fields_at(self.fields, point))


class _Spelling:
    """Checks the values of a table as it was written, and gives each its one spelling.

    A layer's record knows its own fields, so their values are read back from the built layers.
    """

    def __init__(self, table: Mapping[str, Any], axes: Mapping[str, list[Any]]) -> None:
        self._table, self._axes = table, axes
        self._first_point = {name: values[0] for name, values in axes.items()}
        self._first_layers = self._layers_at(self._first_point)

    def of(self, entry: Entry) -> Any:
        if entry.path[0] == "layers":
            return _read_back(self._first_layers, entry.path, entry.value)
        try:
            return _network_value(entry.key, entry.value)
        except GmdistError as error:
            raise _explained(error, entry) from None

    def of_axis(self, user: Entry) -> list[Any]:
        axis, values = user.value, self._axes[user.value]
        if user.path[0] == "layers":
            spelt = [_read_back(self._layers_at(self._first_point | {axis: each}), user.path, each) for each in values]
            # A coordinate holds one kind, so a number beside "1/sqrt(repeat)" is text, which `fields_at` reads.
            has_names = any(isinstance(each, str) for each in spelt)
            return [str(each) if has_names and isinstance(each, float) else each for each in spelt]
        try:
            if user.path == ("widths",):  # a whole list of widths is one value
                return [",".join(map(str, Network(each).widths)) for each in values]
            return [_network_value(user.key, each) for each in values]
        except GmdistError as error:
            raise GmdistError(f"grid.{axis}: {str(error).partition(': ')[2]}") from None

    def _layers_at(self, point: Mapping[str, Any]) -> tuple[Layer, ...]:
        if "layers" not in self._table:
            return ()
        table = {"layers": self._table["layers"]}
        try:
            return as_layers("layers", fields_at(table, point)["layers"])
        except GmdistError as error:
            place, _, cause = str(error).partition(": ")
            entry = next((each for each in entries(table) if place in (each.place, f"{each.place}.layer")), None)
            if entry is not None and entry.names_an_axis(point):
                raise GmdistError(f"grid.{entry.value}: {cause} (for {entry.place})") from None
            raise (error if entry is None else _explained(error, entry)) from None


def _explained(error: GmdistError, entry: Entry) -> GmdistError:
    """A name where a number belongs was meant as an axis."""
    if isinstance(entry.value, str) and entry.value.isidentifier() and " number" in str(error):
        place = entry.place if entry.path[0] == "layers" else entry.key
        return GmdistError(f"network.{place}: axis {entry.value!r} is not defined; add it to [grid], or write a number")
    return error


def _network_value(key: str, value: Any) -> Any:
    if key == "init":
        return Network.init_name(value)
    if key in ("width", "widths"):
        return checked_width(key, value)
    if key in LAW_FIELDS:
        return checked_law_field(key, value)
    if key in ("depth", "outputs"):
        fields: dict[str, Any] = {"depth": 1, key: value}
        return getattr(Network(**fields), key)
    return activation_name(value) if key == "activation" else value


def _read_back(layers: tuple[Layer, ...], path: tuple[Any, ...], written: Any) -> Any:
    """What the records made of the value that was written at a path."""
    node: Any = layers
    for step in path[1:]:
        if step != "layer":
            node = node[step] if isinstance(step, int) else getattr(node, step)
    if isinstance(node, Layer):
        names_its_kind = node.kind != "activation" or _is_the_kind_activation(written)
        return node.kind if names_its_kind else vars(node)["function"]
    is_a_formula = isinstance(written, str) and not isinstance(node, str)  # whose value follows other fields
    return _number_if_one(written) if is_a_formula else node


def _is_the_kind_activation(name: Any) -> bool:
    return vars(as_layers("layers", [name])[0])["function"] is None


def _number_if_one(value: Any) -> Any:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def fields_at(table: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Network's arguments at a point of the grid. Nothing is imported or checked."""

    def filled(entry: Entry) -> Any:
        if not entry.names_an_axis(point):
            is_infinite = isinstance(entry.value, str) and entry.value == "inf"  # strict JSON has no infinity
            return float("inf") if is_infinite else entry.value
        if entry.path == ("widths",):
            return [float(width) for width in point[entry.value].split(",")]
        return _number_if_one(point[entry.value])

    return dict(_mapped(table, filled))


def _is_own_activation(key: str, value: Any) -> bool:
    return key in _ACTIVATION_KEYS and isinstance(value, str) and ":" in value


def own_activations(table: Mapping[str, Any], axes: Mapping[str, Any]) -> list[str]:
    """Each activation of the user's own that some point of the grid names. Nothing is imported or checked."""
    as_a_field = {"activation": "activation"} if "activation" in axes else {}
    names = []
    for entry in entries(as_a_field | dict(table)):
        values = axes[entry.value] if entry.names_an_axis(axes) else [entry.value]
        if hasattr(values, "__iter__"):
            names += [str(each) for each in values if _is_own_activation(entry.key, each)]
    return list(dict.fromkeys(names))


def with_own_activations(fields: Mapping[str, Any], function_for: Callable[[str], Any]) -> dict[str, Any]:
    """Network's arguments, with a function in place of each name of one, so that building it imports nothing."""

    def as_function(entry: Entry) -> Any:
        return function_for(entry.value) if _is_own_activation(entry.key, entry.value) else entry.value

    return dict(_mapped(fields, as_function))


def spelt_out(table: Mapping[str, Any], forms: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The table with each field that was left out, if every one of these canonical forms has it the same."""
    if "layers" in table:  # each layer has its own, which the cells' digests hold
        return dict(table)
    shared = {field: forms[0][field] for field in _FILLED_IN if all(form[field] == forms[0][field] for form in forms)}
    if "bias_scaling" not in shared:  # an explicit bias_variance would change it
        shared.pop("bias_variance", None)
    return dict(table) | {field: value for field, value in shared.items() if field not in table}

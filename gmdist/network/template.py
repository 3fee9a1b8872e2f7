"""A spec's [network] table, and how a point of the grid fills in its fields."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gmdist.errors import GmdistError, suggest
from gmdist.network.activations import activation_name
from gmdist.network.layers.base import KINDS, Layer
from gmdist.network.layers.tables import as_table
from gmdist.network.names import find_name
from gmdist.network.network import Network
from gmdist.network.parameters import LAW_FIELDS, checked_law_field, checked_width

NETWORK_FIELDS = tuple(inspect.signature(Network).parameters)
_NUMERIC = ("width", "widths", "depth", "outputs", "weight_variance", "bias_variance")
#: The fields that a default or an `init` can fill in.
_FILLED_IN = ("activation", *LAW_FIELDS)
#: The keys whose value may be an activation. Any other list in a layer holds layers too.
_ACTIVATION_KEYS = ("activation", "layer", "function")


def _mapped(key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """A field with `change(key, value)` for each single value in it, at any depth. A bare layer's key is "layer"."""
    if isinstance(value, Mapping):
        return {own_key: _mapped(own_key, each, change) for own_key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped("widths" if key == "widths" else "layer", each, change) for each in value]
    return change(key, value)


def _mapped_table(table: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    return dict(_mapped("", table, change))


def _entries(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each single value with its key."""
    found: list[tuple[str, Any]] = []
    _mapped_table(table, lambda key, value: found.append((key, value)))
    return found


def _names_an_axis(key: str, value: Any, axes: Mapping[str, Any]) -> bool:
    """A kind of layer stays one, so that an axis may be called `attention`."""
    return isinstance(value, str) and value in axes and not (key == "layer" and value in KINDS)


class NetworkTemplate:
    """A string that names an axis stands for its value; an axis may itself be a field."""

    def __init__(
        self, table: Mapping[str, Any], axes: Mapping[str, list[Any]], other_axes: tuple[str, ...] = ()
    ) -> None:
        for key in table:
            if key not in NETWORK_FIELDS:
                raise GmdistError(f"network.{key}: unknown key; {suggest(key, NETWORK_FIELDS)}")
        given = {field: value for field, value in table.items() if value is not None}
        self.fields = _mapped_table(given, lambda _, value: as_table(value) if isinstance(value, Layer) else value)
        entries = _entries(self.fields)
        for key, value in entries:
            if key in _NUMERIC and isinstance(value, str) and value not in axes:
                raise GmdistError(f"network.{key}: axis {value!r} is not defined; add it to [grid], or write a number")
        #: For each axis, the key that takes its values.
        users = {value: key for key, value in reversed(entries) if _names_an_axis(key, value, axes)}
        for name in (name for name in axes if name not in users):
            if name in self.fields:
                raise GmdistError(f"grid.{name}: is also set in [network]; keep one of the two")
            if name in NETWORK_FIELDS and name != "layers":
                users[name] = self.fields[name] = name
            elif name not in other_axes:
                where = "layers" if "layers" in self.fields else "widths"
                raise GmdistError(f"grid.{name}: this axis is unused; name it in network.{where}, or remove it")
        self.fields = _mapped_table(
            self.fields, lambda key, value: value if _names_an_axis(key, value, axes) else _canonical(key, value)
        )
        self.axes = {name: [self._label(users.get(name), name, each) for each in axes[name]] for name in axes}

    def _label(self, key: str | None, axis: str, value: Any) -> Any:
        try:
            if key == "widths" and self.fields["widths"] == axis:  # a whole list of widths is one value
                return ",".join(map(str, Network(value).widths))
            return value if key is None else _canonical(key, value)
        except GmdistError as error:
            raise GmdistError(f"grid.{axis}: {str(error).partition(': ')[2]}") from None

    def at(self, point: Mapping[str, Any]) -> Network:
        return Network(**fields_at(self.fields, point))


def fields_at(table: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Network's arguments at a point of the grid. Nothing is imported or checked."""

    def filled(key: str, value: Any) -> Any:
        if _names_an_axis(key, value, point):
            return point[value]
        return float(value) if value == "inf" else value  # strict JSON has no infinity

    fields = _mapped_table(table, filled)
    if isinstance(fields.get("widths"), str):
        fields["widths"] = [float(width) for width in fields["widths"].split(",")]
    return fields


def _is_own_activation(key: str, value: Any) -> bool:
    return key in _ACTIVATION_KEYS and isinstance(value, str) and ":" in value


def own_activations(table: Mapping[str, Any], axes: Mapping[str, Any]) -> list[str]:
    """Each activation of the user's own that some point of the grid names. Nothing is imported or checked."""

    def values() -> Iterator[tuple[str, Any]]:
        as_a_field = {"activation": "activation"} if "activation" in axes else {}
        for key, value in _entries(as_a_field | dict(table)):
            on_axis = axes[value] if _names_an_axis(key, value, axes) else [value]
            yield from ((key, each) for each in (on_axis if hasattr(on_axis, "__iter__") else ()))

    return list(dict.fromkeys(str(value) for key, value in values() if _is_own_activation(key, value)))


def with_own_activations(fields: Mapping[str, Any], function_for: Callable[[str], Any]) -> dict[str, Any]:
    """Network's arguments, with a function in place of each name of one, so that building it imports nothing."""
    return _mapped_table(fields, lambda key, value: function_for(value) if _is_own_activation(key, value) else value)


def spelt_out(table: Mapping[str, Any], forms: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The table with each field that was left out, if every one of these canonical forms has it the same."""
    if "layers" in table:  # each layer has its own, which the cells' digests hold
        return dict(table)
    shared = {field: forms[0][field] for field in _FILLED_IN if all(form[field] == forms[0][field] for form in forms)}
    if "bias_scaling" not in shared:  # an explicit bias_variance would change it
        shared.pop("bias_variance", None)
    return dict(table) | {field: value for field, value in shared.items() if field not in table}


def _canonical(key: str, value: Any) -> Any:
    """The value as Network spells it, so that `ReLU` and `relu`, or 1e3 and 1000, are one coordinate."""
    if key == "init":
        return Network.init_name(value)
    if key in ("width", "widths"):
        return checked_width(key, value)
    if key in LAW_FIELDS:
        return checked_law_field(key, value)
    if key in ("depth", "outputs"):
        fields: dict[str, Any] = {"depth": 1, key: value}
        return getattr(Network(**fields), key)
    if key == "layer" and not callable(value):
        return find_name(value, KINDS) or _activation_if_known(value)
    return activation_name(value) if key in _ACTIVATION_KEYS else value


def _activation_if_known(name: Any) -> Any:
    """An unknown one is refused when the network is built, where its place among the layers is known."""
    try:
        return activation_name(name)
    except GmdistError:
        return name

"""A spec's [network] table, and how a point of the grid fills in its fields."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from gmdist.errors import GmdistError, suggest
from gmdist.network.network import Network

NETWORK_FIELDS = tuple(inspect.signature(Network).parameters)
_NUMERIC = ("width", "widths", "depth", "weight_variance", "bias_variance")
#: The fields that a default or an `init` can fill in.
_FILLED_IN = ("activation", "weights", "biases", "weight_variance", "bias_variance", "bias_scaling")


class NetworkTemplate:
    """A string that names an axis stands for its value; an axis may itself be a field."""

    def __init__(
        self, table: Mapping[str, Any], axes: Mapping[str, list[Any]], other_axes: tuple[str, ...] = ()
    ) -> None:
        for key in table:
            if key not in NETWORK_FIELDS:
                raise GmdistError(f"network.{key}: unknown key; {suggest(key, NETWORK_FIELDS)}")
        self.fields = {field: value for field, value in table.items() if value is not None}
        users = {name: self._field_using(name) for name in axes}
        for numeric in _NUMERIC:
            for value in _listed(table.get(numeric)):
                if isinstance(value, str) and value not in axes:
                    raise GmdistError(
                        f"network.{numeric}: axis {value!r} is not defined; add it to [grid], or write a number"
                    )
        for name, field in users.items():
            if field is None and name in self.fields:
                raise GmdistError(f"grid.{name}: is also set in [network]; keep one of the two")
            if field is None and name in NETWORK_FIELDS:
                users[name] = self.fields[name] = name
            elif field is None and name not in other_axes:
                raise GmdistError(f"grid.{name}: this axis is unused; name it in network.widths, or remove it")
        self._axis_names = set(axes)
        self.fields = {field: self._spelt(field, value) for field, value in self.fields.items()}
        self.axes = {name: [self._label(users[name], name, value) for value in values] for name, values in axes.items()}

    def _field_using(self, axis: str) -> str | None:
        return next((field for field, value in self.fields.items() if axis in _listed(value)), None)

    def _spelt(self, field: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._spelt(field, each) for each in value]
        return value if isinstance(value, str) and value in self._axis_names else _canonical(field, value)

    def _label(self, field: str | None, axis: str, value: Any) -> Any:
        try:
            if field == "widths" and self.fields["widths"] == axis:  # a whole list of widths is one value
                return ",".join(map(str, Network(value).widths))
            return value if field is None else _canonical(field, value)
        except GmdistError as error:
            raise GmdistError(f"grid.{axis}: {str(error).partition(': ')[2]}") from None

    def at(self, point: Mapping[str, Any]) -> Network:
        return Network(**fields_at(self.fields, point))


def fields_at(table: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Network's arguments at a point of the grid. Nothing is imported or checked."""

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(each) for each in value]
        if value == "inf" and value not in point:  # strict JSON has no infinity
            return float(value)
        return point.get(value, value) if isinstance(value, str) else value

    fields = {field: filled(value) for field, value in table.items()}
    if isinstance(fields.get("widths"), str):
        fields["widths"] = [float(width) for width in fields["widths"].split(",")]
    return fields


def spelt_out(table: Mapping[str, Any], forms: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The table with each field that was left out, if every one of these canonical forms has it the same."""
    shared = {field: forms[0][field] for field in _FILLED_IN if all(form[field] == forms[0][field] for form in forms)}
    if "bias_scaling" not in shared:  # an explicit bias_variance would change it
        shared.pop("bias_variance", None)
    return dict(table) | {field: value for field, value in shared.items() if field not in table}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _canonical(field: str, value: Any) -> Any:
    """The value as Network spells it, so that `ReLU` and `relu`, or 1e3 and 1000, are one coordinate."""
    if field == "init":
        return Network.init_name(value)
    if field in ("width", "widths"):
        return (Network(width=value, depth=1) if field == "width" else Network([value])).widths[0]
    fields: dict[str, Any] = {"depth": 1, field: value}
    return getattr(Network(**fields), field)

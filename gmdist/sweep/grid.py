"""A grid's axes, and how a point of it fills in the fields of a Network."""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from gmdist.errors import GmdistError, suggest
from gmdist.network import Network

MAX_CELLS = 100_000
#: Axis values are plain JSON: numbers, strings and booleans.
Axes = dict[str, list[Any]]
Point = dict[str, Any]

NETWORK_FIELDS = tuple(inspect.signature(Network).parameters)
_NUMERIC = ("width", "widths", "depth", "weight_variance", "bias_variance")


def checked_axes(grid: Mapping[str, Any]) -> Axes:
    axes = {}
    for name, values in grid.items():
        values = values.tolist() if hasattr(values, "tolist") else values
        if not name.isidentifier() or name.startswith("_"):
            raise GmdistError(f"grid.{name!r}: name an axis with letters, digits and underscores, a letter first")
        if not isinstance(values, list | tuple | range) or not values:
            raise GmdistError(f"grid.{name}: must be a list of values, such as [1, 10, 100], not {values!r}")
        axes[name] = values
    check_size(axes)
    return {name: list(values) for name, values in axes.items()}


def check_size(axes: Mapping[str, Any]) -> None:
    if (cells := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise GmdistError(f"grid: has {cells:,} cells, past the limit of {MAX_CELLS:,}; split it over several stores")


def distinct(axes: Axes) -> Axes:
    """The same axes, once each is known to make a coordinate."""
    for name, values in axes.items():
        kinds = {next((kind for kind in (bool, Real, str) if isinstance(value, kind)), None) for value in values}
        if len(kinds) > 1 or None in kinds or any(value != value for value in values):
            raise GmdistError(f"grid.{name}: must hold only numbers, only strings or only booleans")
        if len(set(values)) < len(values):
            twice = next(value for value in values if values.count(value) > 1)
            raise GmdistError(f"grid.{name}: lists {twice!r} twice; keep one")
    return axes


def points(axes: Axes) -> Iterator[Point]:
    """Every point, in C order."""
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


class NetworkTemplate:
    """The [network] table. A string that names an axis stands for its value; an axis may itself be a field."""

    def __init__(self, table: Mapping[str, Any], axes: Axes, other_axes: tuple[str, ...] = ()) -> None:
        for key in table:
            if key not in NETWORK_FIELDS:
                raise GmdistError(f"network.{key}: unknown key; {suggest(key, NETWORK_FIELDS)}")
        self.fields = dict(table)
        users = {name: self._field_using(name) for name in axes}
        for numeric in _NUMERIC:
            for value in _listed(table.get(numeric)):
                if isinstance(value, str) and value not in axes:
                    raise GmdistError(
                        f"network.{numeric}: axis {value!r} is not defined; add it to [grid], or write a number"
                    )
        for name, field in users.items():
            if field is None and name in table:
                raise GmdistError(f"grid.{name}: is also set in [network]; keep one of the two")
            if field is None and name in NETWORK_FIELDS:
                users[name] = self.fields[name] = name
            elif field is None and name not in other_axes:
                raise GmdistError(f"grid.{name}: this axis is unused; name it in network.widths, or remove it")
        self._axis_names = set(axes)
        self.fields = {field: self._spelt(field, value) for field, value in self.fields.items()}
        self.axes = distinct(
            {name: [self._label(users[name], name, value) for value in values] for name, values in axes.items()}
        )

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

    def at(self, point: Point) -> Network:
        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return [filled(each) for each in value]
            return point.get(value, value) if isinstance(value, str) else value

        fields = {field: filled(value) for field, value in self.fields.items()}
        if isinstance(fields.get("widths"), str):
            fields["widths"] = [float(width) for width in fields["widths"].split(",")]
        return Network(**fields)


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

"""The attributes of a Dataset of statistics or draws. Tables are kept as JSON text, since NetCDF's cannot nest."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_parsed = lru_cache(maxsize=4)(json.loads)  # a spec can hold two million inputs


def table_in(attributes: Mapping[Any, Any], name: str) -> dict[str, Any]:
    """Empty if there is none. A store of format 1 has the table itself, not its text."""
    value = attributes.get(name, {})
    return dict(_parsed(value) if isinstance(value, str) else value)

"""Layers' names: which are the same part of successive blocks, and how to list many in a few words."""

import re
from collections import defaultdict
from collections.abc import Sequence

_MOST_LISTED = 4
#: The first part that is a number, as in h.3.mlp; or else a number that ends a part, as in fc3 and relu#3.
_COUNTERS = re.compile(r"(?<![^.])\d+(?![^.#])"), re.compile(r"\d+(?![^.])")


def families(layers: Sequence[str]) -> dict[str, list[int]]:
    """The places of layers whose names differ only in a counter, by their pattern: h.0.mlp and h.1.mlp are h.*.mlp."""
    found = defaultdict(list)
    for place, name in enumerate(layers):
        counter = next((each for each in _COUNTERS if each.search(name)), _COUNTERS[0])
        found[counter.sub("*", name, count=1)].append(place)
    return dict(found)


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_LISTED + 1:
        return f"{', '.join(names[:_MOST_LISTED])} and {len(names) - _MOST_LISTED} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

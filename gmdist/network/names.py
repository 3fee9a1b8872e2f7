"""Names that may carry one parameter, such as `leaky_relu(0.25)`."""

import math
import re
from collections.abc import Iterable

from gmdist.errors import GmdistError, suggest

_NAME = re.compile(r"\s*([\w -]+?)\s*(?:\(([^()]*)\))?\s*")


def _bare(name: str) -> str:
    return re.sub(r"[_ -]", "", name.lower())


def parse_name(field: str, text: object, choices: Iterable[str]) -> tuple[str, float | None]:
    """The choice that `text` spells, in any case, and its parameter. A choice that takes one ends in `(x)`."""
    choices = list(choices)
    match = _NAME.fullmatch(text) if isinstance(text, str) else None
    for choice in choices:
        name, takes_parameter, _ = choice.partition("(")
        if match is None or _bare(match[1]) != _bare(name):
            continue
        if not takes_parameter:
            if match[2]:
                raise GmdistError(f"{field}: {name} takes no parameter; write {name!r}")
            return name, None
        try:
            parameter = float(match[2] or "")
        except ValueError:
            parameter = math.nan
        if not math.isfinite(parameter):
            raise GmdistError(f"{field}: {text!r} needs a finite number in brackets; write {choice!r}")
        return name, parameter
    raise GmdistError(f"{field}: {text!r} is unknown; {suggest(str(text), choices)}")


def spell(name: str, parameter: float) -> str:
    """The one spelling of a name with a parameter."""
    return f"{name}({repr(parameter + 0.0).removesuffix('.0')})"

"""Names that may carry one parameter, such as `leaky_relu(0.25)`."""

import math
import re
from collections.abc import Iterable

from gmdist.errors import GmdistError, suggest

_NAME = re.compile(r"\s*([\w -]+?)\s*(?:\(([^()]*)\))?\s*")


def _bare(name: str) -> str:
    return re.sub(r"[_ -]", "", name.lower())


def find_name(text: object, choices: Iterable[str]) -> str | None:
    """The choice that `text` spells, in any case, whatever is in its brackets."""
    match = _NAME.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        return None
    return next((choice for choice in choices if _bare(match[1]) == _bare(choice.partition("(")[0])), None)


def parse_name(field: str, text: object, choices: Iterable[str]) -> tuple[str, float | None]:
    """The name that `text` spells, and its parameter. A choice that takes one ends in `(x)`."""
    choices = list(choices)
    if (choice := find_name(text, choices)) is None:
        raise GmdistError(f"{field}: {text!r} is unknown; {suggest(str(text), choices)}")
    name, takes_parameter, _ = choice.partition("(")
    in_brackets = str(text).partition("(")[2].partition(")")[0]
    if not takes_parameter:
        if in_brackets:
            raise GmdistError(f"{field}: {name} takes no parameter; write {name!r}")
        return name, None
    try:
        parameter = float(in_brackets)
    except ValueError:
        parameter = math.nan
    if not math.isfinite(parameter):
        raise GmdistError(f"{field}: {text!r} needs a finite number in brackets; write {choice!r}")
    return name, parameter


def spell(name: str, parameter: float) -> str:
    """The one spelling of a name with a parameter."""
    number = repr(parameter + 0.0).removesuffix(".0")  # adding zero turns −0.0 into 0.0
    return f"{name}({number})"

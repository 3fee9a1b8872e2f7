"""Which tensor is meant, when a module returns a tuple, a dict or a record such as Hugging Face's ModelOutput."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from gmdist.errors import GmdistError, suggest

#: A key, a position, or a function of what the module returns. None takes `main_tensor`.
OutputChoice = str | int | Callable[[Any], Any] | None

_USUAL_KEYS = ("logits", "last_hidden_state")


def checked_choice(output: Any) -> OutputChoice:
    if output is None or callable(output) or (isinstance(output, str | int) and not isinstance(output, bool)):
        choice: OutputChoice = output
        return choice
    raise GmdistError(f"output: must be a key, a position or a function of what the module returns; got {output!r:.60}")


def main_tensor(value: Any) -> Any:
    """The first of a sequence; a record's logits, last hidden state or only tensor; and otherwise the value itself."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list):  # attention and recurrent layers return more
        return main_tensor(value[0]) if value else value
    tensors = {key: each for key, each in _fields(value).items() if isinstance(each, Tensor)}
    if len(tensors) == 1:
        return next(iter(tensors.values()))
    return next((tensors[key] for key in _USUAL_KEYS if key in tensors), value)


def with_replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    """What a module returned, with another tensor in place of its `main_tensor`."""
    if value is old:
        return new
    if isinstance(value, tuple | list):
        entries = [with_replaced(each, old, new) for each in value]
        return value._make(entries) if hasattr(value, "_make") else type(value)(entries)
    if not (keys := [key for key, each in _fields(value).items() if each is old]):
        return value
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **dict.fromkeys(keys, new)}
    replaced = copy.copy(value)
    for key in keys:
        if isinstance(replaced, MutableMapping):
            replaced[key] = new
        else:
            object.__setattr__(replaced, key, new)  # a dataclass may be frozen
    return replaced


def chosen_output(value: Any, choice: OutputChoice) -> Any:
    if callable(choice):
        return choice(value)
    if choice is None:
        value = main_tensor(value)
    else:
        for step in [choice] if isinstance(choice, int) or choice in _fields(value) else choice.split("."):
            value = _entry(value, step)
    if not isinstance(value, Tensor) and (keys := list(_fields(value))):
        raise GmdistError(f"output: the module returns {', '.join(map(repr, keys))}; choose one with `output`")
    return value


def _entry(value: Any, step: str | int) -> Any:
    fields = _fields(value)
    if step in fields:
        return fields[step]
    if str(step).removeprefix("-").isdecimal():
        entries = value if isinstance(value, tuple | list) else list(fields.values())
        if -len(entries) <= int(step) < len(entries):
            return entries[int(step)]
    elif fields:
        raise GmdistError(f"output: the module returns no {step!r}; {suggest(str(step), list(map(str, fields)))}")
    raise GmdistError(f"output: the module returns a {type(value).__name__} that has no entry {step!r}")


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {}

"""Which submodules `record` means. A name keeps a submodule's values; a pattern keeps only their moments."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gmdist.errors import GmdistError, suggest
from gmdist.sampling.ensemble import checked_keep
from gmdist.sampling.modules.layer_table import NTK, TABLE

_TAKEN = ("output", "sample", "input", "unit", "n_samples", "zarr.json", TABLE, NTK)


def keeps_ntk(keep: Any) -> bool:
    names = checked_keep(keep)
    if others := [name for name in names if name != NTK]:
        raise GmdistError(f"keep: a module has only 'ntk'; for {others[0]!r}, read it with Network.from_module")
    return bool(names)


def checked_record(record: Any) -> tuple[str, ...]:
    listed = list(record) if isinstance(record, Iterable) and not isinstance(record, str) else [record]
    if not all(isinstance(each, str) for each in listed):
        raise GmdistError(f"record: must be names of submodules, or patterns such as 'h.*'; got {record!r:.60}")
    names = tuple(dict.fromkeys(listed))
    taken = {*_TAKEN, *(f"{each}_unit" for each in names)}
    for name in names:
        if not name.strip(".") or "/" in name or not name.isprintable() or name in taken:
            raise GmdistError(f"record: {name!r} cannot name a variable of the draws; rename that submodule")
    return names


def is_pattern(entry: str) -> bool:
    return "*" in entry


def recorded_submodules(module: nn.Module, record: Sequence[str]) -> dict[str, nn.Module]:
    """By name. One that is registered under two names appears once, unless `record` spells out the second."""
    if not record:
        return {}
    if isinstance(module, torch.jit.ScriptModule):
        raise GmdistError("record: a TorchScript module takes no hooks; return the module before it is scripted")
    found: dict[str, nn.Module] = {}
    for entry in record:
        found |= _matching(module, entry) if is_pattern(entry) else {entry: _named(module, entry)}
    return found


def _named(module: nn.Module, name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        names = [each for each, _ in module.named_modules() if each]
        raise GmdistError(f"record: the module has no submodule {name!r}; {suggest(name, names)}") from None


def _matching(module: nn.Module, pattern: str) -> dict[str, nn.Module]:
    submodules = {name: each for name, each in module.named_modules() if name}
    if found := {name: each for name, each in submodules.items() if _expression(pattern).fullmatch(name)}:
        return {name: each for name, each in found.items() if not isinstance(each, torch.jit.ScriptModule)}
    deeper = next((name for name in submodules if _expression(f"**.{pattern}").fullmatch(name)), None)
    hint = f"'**.{pattern}' would match {deeper!r}" if deeper else suggest(pattern, list(submodules))
    raise GmdistError(f"record: no submodule matches {pattern!r}; {hint}")


@functools.lru_cache(maxsize=256)
def _expression(pattern: str) -> re.Pattern[str]:
    """As for paths: `*` stays within one part of a name, and `**` crosses dots."""
    wildcards = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}
    parts = re.split(r"(\*\*\.|\*\*|\*)", re.sub(r"\*{3,}", "**", pattern))
    return re.compile("".join(wildcards.get(part) or re.escape(part) for part in parts))

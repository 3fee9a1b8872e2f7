"""The user's modules as a run first read them. The client and every worker run these same bytes.

Python's own import would not do: it keeps the first module of a name for the life of the process, whichever
folder that came from and however it has been edited since.
"""

from __future__ import annotations

import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from gmdist.own_code.fingerprint import fingerprint
from gmdist.own_code.sources import LIBRARIES, Source, own_sources

#: Spec folders that this module has put on sys.path.
_searched: list[str] = []


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    sources: dict[str, Source]
    #: For each "module:function" that is not installed.
    fingerprints: dict[str, str]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, names: Sequence[str], folder: Path) -> Snapshot:
        """Of the functions that a spec in `folder` names."""
        if not names:
            return cls(folder, {}, {})
        with _turns.taken_by(cls(folder, {}, {})):  # so that no other spec's modules are found
            by_name = {name: sources for name in names if (sources := own_sources(name, folder))}
        merged = {module: source for sources in by_name.values() for module, source in sources.items()}
        return cls(folder, merged, {name: fingerprint(name, sources) for name, sources in by_name.items()})

    @contextmanager
    def imported(self) -> Iterator[None]:
        """Within this, imports give the snapshot's modules. Afterwards the process has its own back."""
        with _turns.taken_by(self) if self.sources else nullcontext():
            yield

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.imported():
            return function(*arguments)

    # With these three, a snapshot is a finder and a loader for Python's import system.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        locations = [str(source.package_folder)] if source.package_folder else None
        return spec_from_file_location(name, source.path, loader=self, submodule_search_locations=locations)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


class _Turns:
    """sys.modules belongs to the whole process, so threads of different snapshots take turns with it."""

    def __init__(self) -> None:
        self._changed, self._undo = threading.Condition(), ExitStack()
        self._token, self._users = "", 0

    @contextmanager
    def taken_by(self, snapshot: Snapshot) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._token == snapshot.token)
            if not self._users:
                self._undo.enter_context(_installed(snapshot))
            self._token, self._users = snapshot.token, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._undo.close()
                    self._changed.notify_all()


_turns = _Turns()


@lru_cache(maxsize=8)
def _modules_of(token: str) -> dict[str, ModuleType]:
    """What a snapshot has imported in this process. It is kept, so that each task need not import again."""
    invalidate_caches()  # the files may be newer than the import system's listing of their folder
    return {}


@contextmanager
def _installed(snapshot: Snapshot) -> Iterator[None]:
    ours = _modules_of(snapshot.token)
    tops = {name.partition(".")[0] for name in (*snapshot.sources, *ours)}
    theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}
    before = set(sys.modules)
    _search_in(str(snapshot.folder))
    sys.modules.update(ours)
    sys.meta_path.insert(0, snapshot)
    try:
        yield
    finally:
        sys.meta_path.remove(snapshot)
        imported = set(sys.modules) - before
        # A module that was imported by a computed name is not in the snapshot, but must not linger either.
        tops |= {name for name in imported if snapshot.sources and _is_beside_the_spec(name, snapshot.folder)}
        ours.update({name: sys.modules[name] for name in imported if name.partition(".")[0] in tops})
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(theirs)


def _is_beside_the_spec(name: str, folder: Path) -> bool:
    origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
    return name not in LIBRARIES and origin in (str(folder / f"{name}.py"), str(folder / name / "__init__.py"))


def _search_in(folder: str) -> None:
    """Let modules in this spec's folder be imported, after the installed ones, and those of no earlier spec."""
    while _searched:
        if (earlier := _searched.pop()) in sys.path:
            sys.path.remove(earlier)
    if folder not in sys.path:
        sys.path.append(folder)
        _searched.append(folder)

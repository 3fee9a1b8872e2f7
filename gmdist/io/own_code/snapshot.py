"""The user's modules as a run first read them. The client and every worker run these same bytes.

Python's own import would not do: it keeps the first module of a name for the life of the process, whichever
folder that came from and however it has been edited since. So a run imports the user's modules afresh, while
those that the process already has are set aside.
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
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gmdist.io.own_code.fingerprint import fingerprints
from gmdist.io.own_code.sources import Source, own_root, read_source


@dataclass(eq=False)
class Snapshot:
    #: Each "module:function" that a spec names, and the spec's folder.
    names: Sequence[str]
    folder: Path
    #: By module. Each is added as it is first imported.
    sources: dict[str, Source] = field(default_factory=dict)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextmanager
    def imported(self) -> Iterator[None]:
        """Within this, imports give the snapshot's modules. Afterwards the process has its own back."""
        with _turns.taken_by(self) if self.names else nullcontext():
            yield

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.imported():
            return function(*arguments)

    def complete(self) -> dict[str, str]:
        """Add the modules that those so far import only later, inside functions. Returns the code's fingerprints."""
        with self.imported():
            waiting, seen = list(self.sources), set(self.sources)
            while waiting:
                module = waiting.pop()
                for name in self.sources[module].imports(module):
                    if name not in seen and self._source(name):
                        waiting.append(name)
                    seen.add(name)
        return fingerprints(self.names, self.sources)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """With this, a snapshot is a finder for Python's import system."""
        if (source := self._source(name)) is None:
            return None
        locations = [str(source.package_folder)] if source.package_folder else None
        loader = _FromBytes(name, source)
        return spec_from_file_location(name, source.path, loader=loader, submodule_search_locations=locations)

    def _source(self, name: str) -> Source | None:
        if name not in self.sources:
            parent, _, own = name.rpartition(".")
            if parent:
                root = self.sources[parent].package_folder if parent in self.sources else None
            else:
                root = self._root_of(name)
            if root is not None and (source := read_source(root, own)):
                self.sources[name] = source
        return self.sources.get(name)

    def _root_of(self, name: str) -> Path | None:
        """Where Python finds it; but the spec's folder comes before any other that the process happens to search."""
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        root = own_root(spec, self.folder)
        if spec is None or root not in _state_of(self.token).searched_before:
            return root
        beside = read_source(self.folder, name)
        # As in Python, a folder with no __init__.py gives way to a real module.
        return self.folder if beside and (beside.path.is_file() or spec.origin is None) else root


class _FromBytes(SourceFileLoader):
    """It never reads a .pyc file, which is checked only by size and to the second."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.path if source.path.suffix == ".py" else source.path / "__init__.py"))
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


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


@dataclass
class _State:
    """What a snapshot's code has done to this process. It is kept between turns, so that tasks import once."""

    searched_before: set[Path]
    path: list[str] | None = None
    modules: dict[str, ModuleType] = field(default_factory=dict)
    default_dtype: Any = None


@lru_cache(maxsize=8)
def _state_of(token: str) -> _State:
    invalidate_caches()  # the files may be newer than the import system's listing of their folder
    return _State({Path(each).absolute() for each in sys.path})


@contextmanager
def _installed(snapshot: Snapshot) -> Iterator[None]:
    import torch  # any model or activation loads it

    state, path, default_dtype = _state_of(snapshot.token), list(sys.path), torch.get_default_dtype()
    theirs = _take_out_own_modules(snapshot)
    sys.modules.update(state.modules)
    sys.path[:] = state.path or [*path, str(snapshot.folder)]
    sys.meta_path.insert(0, snapshot)
    torch.set_default_dtype(state.default_dtype or default_dtype)
    try:
        yield
    finally:
        sys.meta_path.remove(snapshot)
        state.modules, state.path = _take_out_own_modules(snapshot), list(sys.path)
        state.default_dtype = torch.get_default_dtype()
        sys.modules.update(theirs)
        sys.path[:] = path
        torch.set_default_dtype(default_dtype)


def _take_out_own_modules(snapshot: Snapshot) -> dict[str, ModuleType]:
    """Compiled ones stay, since they cannot be loaded twice."""
    loaded = dict(sys.modules)
    tops = {name for name in loaded if "." not in name and (name in snapshot.sources or _is_own(name, snapshot))}
    files = {name: getattr(loaded[name], "__file__", None) for name in loaded if name.partition(".")[0] in tops}
    return {name: sys.modules.pop(name) for name, file in files.items() if not str(file).endswith(".so")}


def _is_own(name: str, snapshot: Snapshot) -> bool:
    spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
    # Under another name, it is a script that is running, or an alias.
    return spec is not None and spec.name == name and own_root(spec, snapshot.folder) is not None

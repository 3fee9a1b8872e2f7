"""The source of a user's module, and of those that it imports from beside it, as they are on disk now.

Nothing is imported to find them. Installed libraries are left out.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from gmdist.files import reading

#: These cannot be imported twice, even when they run from a source tree.
LIBRARIES = ("gmdist", "torch", "numpy", "scipy", "__main__")


class Source(NamedTuple):
    #: A module's file, or the folder of a package that has no __init__.py.
    path: Path
    text: bytes

    @property
    def package_folder(self) -> Path | None:
        if self.path.name == "__init__.py":
            return self.path.parent
        return None if self.path.suffix == ".py" else self.path

    def statements(self) -> list[ast.stmt]:
        """Those that an import runs. A file that does not parse has none, and importing it reports why."""
        try:
            body = ast.parse(self.text).body
        except (SyntaxError, ValueError):
            return []
        return [each for each in body if not _is_main_guard(each)]


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def own_sources(name: str, folder: Path) -> dict[str, Source]:
    """By module name, for "module:function". It is empty if the module is installed."""
    module = name.partition(":")[0]
    if not all(part.isidentifier() for part in module.split(".")):
        return {}
    home = _root_of(module.partition(".")[0], folder)
    found: dict[str, Source] = {}
    waiting, seen = list(_with_parents(module)) if home else [], set()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        root = _root_of(module.partition(".")[0], folder)
        if root is not None and root in (home, folder) and (source := _read(root, module)):
            found[module] = source
            waiting += [parent for imported in _imports(module, source) for parent in _with_parents(imported)]
    return found


def _with_parents(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _root_of(top: str, folder: Path) -> Path | None:
    """The folder that holds a top-level module of the user's: the spec's, unless the module is installed."""
    if top in LIBRARIES or top in sys.stdlib_module_names:
        return None
    # Not importlib's own find_spec, which answers from sys.modules.
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    places: Sequence[str | None] = [] if spec is None else spec.submodule_search_locations or [spec.origin]
    elsewhere = next((Path(place).absolute().parent for place in places if place), None)
    if elsewhere is not None and elsewhere != folder and _holds_installed(elsewhere):
        return None
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
        return folder
    return folder if (folder / top).is_dir() and not (spec and spec.origin) else elsewhere


def _holds_installed(root: Path) -> bool:
    if root.name in ("site-packages", "dist-packages") or root.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(root.glob("*.dist-info"))


def _read(root: Path, module: str) -> Source | None:
    base = root.joinpath(*module.split("."))
    for path in (base / "__init__.py", base.with_suffix(".py")):
        with reading(path):
            if path.is_file():
                return Source(path, path.read_bytes())
    return Source(base, b"") if base.is_dir() else None


def _imports(module: str, source: Source) -> Iterator[str]:
    """Every name that might be an imported module, inside functions too."""
    package = module if source.package_folder else module.rpartition(".")[0]
    for node in (node for statement in source.statements() for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leaves its package
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)

"""Telling the user's modules from installed libraries, and reading their source as it is on disk now."""

import ast
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from gmdist.io.files import reading

#: These cannot be imported twice, even when they run from a source tree.
_LIBRARIES = ("gmdist", "torch", "numpy", "scipy", "sitecustomize", "__main__", "__mp_main__")
#: A package of more files than this, away from the spec, is taken for a library's checkout.
_MOST_FILES = 500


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

    def imports(self, module: str) -> Iterator[str]:
        """Every name that might be a module that it imports, inside functions too. Parents come first."""
        package = module if self.package_folder else module.rpartition(".")[0]
        names: list[str] = []
        for node in (node for statement in self.statements() for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import that leaves its package
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{parent}.{alias.name}" for alias in node.names]
        for name in names:
            yield from itertools.accumulate(name.split("."), "{}.{}".format)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def read_source(root: Path, name: str) -> Source | None:
    """Of the module or package of this name in a folder."""
    for path in (root / name / "__init__.py", root / f"{name}.py"):
        with reading(path):
            if path.is_file():
                return Source(path, path.read_bytes())
    return Source(root / name, b"") if (root / name).is_dir() else None


def own_root(spec: ModuleSpec | None, folder: Path) -> Path | None:
    """The folder that holds a top-level module, if that is the user's own Python; `folder` is the spec's."""
    if spec is None or "." in spec.name or spec.name in _LIBRARIES or spec.name in sys.stdlib_module_names:
        return None
    place = next(iter(spec.submodule_search_locations or []), None) or spec.origin
    if place is None or (spec.submodule_search_locations is None and not place.endswith(".py")):
        return None
    root = Path(place).absolute().parent
    return root if root == folder or not _is_a_library(place) else None


@lru_cache(maxsize=4096)
def _is_a_library(place: str) -> bool:
    path = Path(place).absolute()
    if path.parent.name in ("site-packages", "dist-packages") or path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    files_past_the_limit = itertools.islice(path.rglob("*.py"), _MOST_FILES, None)
    return any(path.parent.glob("*.dist-info")) or any(files_past_the_limit)

"""Digests of the code that a user's functions can reach. Comments, layout and unrelated definitions do not count."""

import ast
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gmdist.io.own_code.sources import Source

#: With any of these, code can reach a definition without spelling its name.
_INDIRECT = {
    "globals",
    "getattr",
    "vars",
    "eval",
    "exec",
    "__dict__",
    "__subclasses__",
    "__init_subclass__",
    "metaclass",
}
#: Decorators that are known to register nothing.
_PLAIN_DECORATORS = {"dataclass", "no_grad", "inference_mode", "cache", "lru_cache", "contextmanager"}


def fingerprints(names: Iterable[str], sources: Mapping[str, Source]) -> dict[str, str]:
    """For each definition that these "module:function" reach, and for each module's other statements."""
    statements = [(module, node) for module in sources for node in _one_by_one(sources[module])]
    # Python itself calls a module's __getattr__.
    used = {"__getattr__", *(part for name in names for part in re.split(r"[.:]", name))}
    reached: set[int] = set()
    while newly := [i for i, (_, node) in enumerate(statements) if i not in reached and _is_needed(node, used)]:
        reached.update(newly)
        used.update(each for i in newly for each in _names_in(statements[i][1]))
    code: dict[str, list[Any]] = defaultdict(list, {module: [] for module in sources})
    for module, node in (statements[i] for i in sorted(reached)):
        defined = _only_defines(node)
        code[f"{module}:{defined}" if defined else module].append(_plain(node))
    return {key: hashlib.sha256(ascii(trees).encode()).hexdigest()[:16] for key, trees in sorted(code.items())}


def _one_by_one(source: Source) -> Iterator[ast.stmt]:
    """A module's statements, with a separate import for each name."""
    for node in source.statements():
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif not _is_docstring(node):
            yield node


def _is_needed(node: ast.stmt, used: set[str]) -> bool:
    defined = _only_defines(node)
    return defined is None or defined in used or bool(used & _INDIRECT)


def _only_defines(node: ast.stmt) -> str | None:
    """The name that a statement binds, if it can have no other effect."""
    match node:
        case ast.FunctionDef() | ast.ClassDef() if all(map(_is_plain, node.decorator_list)):
            return node.name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]) if alias.name != "*":
            return alias.asname or alias.name.partition(".")[0]
        case ast.Assign(targets=[ast.Name(id=name)]) if not any(isinstance(each, ast.Call) for each in ast.walk(node)):
            return name
    return None


def _is_plain(decorator: ast.expr) -> bool:
    return ast.unparse(decorator).partition("(")[0].rpartition(".")[2] in _PLAIN_DECORATORS


def _names_in(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name) | ast.FunctionDef(name=name):
                yield name
            case ast.keyword(arg="metaclass"):
                yield "metaclass"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _plain(node: Any) -> Any:
    """The tree as nested lists. Empty fields are left out, since each Python adds some; `ast.dump` would differ."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    return [type(node).__name__, *((name, _plain(v)) for name, v in ast.iter_fields(node) if v not in (None, []))]

"""Users' own code, named as "module:function"."""

import pkgutil
import sys
from typing import Any

from gmdist.errors import GmdistError


def resolve(field: str, name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise GmdistError(
            f"{field}: cannot import {name!r} ({error}); write 'module:function', "
            "with the module installed or beside the spec"
        ) from None
    if not callable(found):
        raise GmdistError(f"{field}: {name!r} is a {type(found).__name__}; name a function")
    return found


def search_in(folder: str) -> None:
    """Let modules in `folder` be imported, after the installed ones."""
    if folder not in sys.path:
        sys.path.append(folder)

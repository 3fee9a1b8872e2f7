"""Functions that are named as "module:function"."""

import pkgutil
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
    except Exception as error:
        raise GmdistError(f"{field}: importing {name!r} raised {error!r:.300}") from error
    if not callable(found):
        raise GmdistError(f"{field}: {name!r} is a {type(found).__name__}; name a function")
    return found

"""Functions that are named as "module:function"."""

import pkgutil
import sys
from typing import Any

from gmdist.errors import GmdistError


def resolve(field: str, name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, ValueError, SyntaxError) as error:
        raise GmdistError(
            f"{field}: cannot import {name!r} ({error}); write 'module:function', "
            "with the module installed or beside the spec"
        ) from None
    except (Exception, SystemExit) as error:
        module = sys.modules.get(name.partition(":")[0])
        if isinstance(error, AttributeError) and module is not None:
            raise GmdistError(f"{field}: cannot import {name!r} ({error}); that is {module!r}") from None
        raise GmdistError(
            f"{field}: importing {name!r} raised {error!r:.300}; each run imports it afresh, so guard what it can "
            "do only once, and what only a script should do"
        ) from error
    if not callable(found):
        raise GmdistError(f"{field}: {name!r} is a {type(found).__name__}; name a function")
    return found

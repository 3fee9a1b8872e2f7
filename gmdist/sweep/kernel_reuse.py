"""Taking the tiles of costly kernels from another store, which a spec names as `reuse_kernels`."""

from pathlib import Path

from gmdist.errors import GmdistError
from gmdist.io.own_code.witnesses import first_that_differs
from gmdist.sweep.request import Request, locate
from gmdist.sweep.store.layout import Layout
from gmdist.sweep.store.store import Store
from gmdist.sweep.store.tiles import Tiles


def tiles_to_reuse(request: Request, layout: Layout) -> Tiles | None:
    """A kernel's name has only the name of an activation of the user's own, so the stores must agree on its code."""
    table = request.spec.inference
    if table is None or (given := table.reuse_kernels) is None:
        return None
    try:
        store = Store(locate(given if "://" in given else request.code.folder / Path(given).expanduser()))
        other = store.require_layout()
    except GmdistError as error:
        raise GmdistError(f"inference.reuse_kernels: {str(error).removeprefix('store: ')}") from None
    edited = (name for name, code in layout.fingerprints.items() if other.fingerprints.get(name, code) != code)
    if name := next(edited, None) or first_that_differs(other.witnesses, layout.witnesses):
        raise GmdistError(
            f"inference.reuse_kernels: {name} has changed since {store.location} was drawn; restore it, or reuse none"
        )
    return Tiles(store.objects, other.store_id)

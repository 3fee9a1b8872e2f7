"""A gmdist store: its layouts, and the Zarr metadata and statistics that are derived from the newest.

Layouts are numbered files that are never rewritten, so a run that is killed leaves a whole one behind.
"""

from __future__ import annotations

import json
import platform
import re
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from gmdist.errors import GmdistError
from gmdist.sweep.layout import FORMAT, Layout
from gmdist.sweep.objects import Objects

if TYPE_CHECKING:
    import xarray as xr

_ROOT = "zarr.json"
_PACKAGES = ("gmdist", "torch", "numba", "numpy", "scipy", "xarray", "zarr", "dask")


class Store:
    def __init__(self, location: str) -> None:
        self.objects = Objects(location)
        self.location = location
        self._number = 0

    def _newest(self) -> int:
        found = (re.fullmatch(r"_layout/(\d+)\.json", key) for key, _ in self.objects.sizes("_layout"))
        return max((int(match[1]) for match in found if match), default=0)

    @property
    def layout_key(self) -> str:
        return f"_layout/{self._number:06}.json"

    def read_layout(self) -> Layout | None:
        """None where there is no store yet. Anything else that is not a gmdist store is refused."""
        # Asked first, since a run beside this one may be creating the store.
        if self.objects.is_unused() and not self._newest():
            return None
        self._number = self._newest()
        if not self._number:
            raise GmdistError(f"store: {self.location} exists and is not a gmdist store; choose a new or empty folder")
        try:
            fields = json.loads(bytes(self.objects.get(self.layout_key) or b""))
            for found in (
                fields["gmdist_format"],
                self._root().get("attributes", {}).get("gmdist_format", FORMAT),
            ):
                if found != FORMAT:
                    raise GmdistError(f"store: {self.location} has format {found!r}, not {FORMAT}; upgrade gmdist")
            return Layout.from_json(fields)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise GmdistError(
                f"store: {self.location}/{self.layout_key} is damaged; restore it, or delete it and rerun"
            ) from None

    def require_layout(self) -> Layout:
        layout = self.read_layout()
        if layout is None:
            raise GmdistError(f"store: there is no gmdist store at {self.location}; `gmdist run` makes one")
        return layout

    def locked(self, patience: float = 0) -> AbstractContextManager[None]:
        self.read_layout()  # a folder that is not ours must not get even the lock
        return self.objects.locked(patience)

    def write_layout(self, layout: Layout) -> None:
        self._refuse_if_overtaken()
        self._number += 1
        self.objects.put(self.layout_key, layout.dumps(), must_be_new=True)

    def _refuse_if_overtaken(self) -> None:
        if self._newest() != self._number:
            raise GmdistError(f"store: another run has changed {self.location}; wait for it to end, then rerun")

    def _root(self) -> dict[str, Any]:
        try:
            return dict(json.loads(bytes(self.objects.get(_ROOT) or b"{}")))
        except ValueError:  # it is derived, so the next run writes it again
            return {}

    def is_published(self) -> bool:
        return bool(self._root().get("attributes", {}).get("layout") == self._number)

    def read_statistics(self) -> xr.Dataset | None:
        """None until a run has reduced, or if they are damaged. They are derived, so a rerun mends them."""
        if "n_samples" not in (self._root().get("consolidated_metadata") or {}).get("metadata", {}):
            return None
        from gmdist.sweep.zarr_tree import read_tree

        try:
            return read_tree(self.objects.backend)
        except ValueError:
            return None

    def require_statistics(self) -> xr.Dataset:
        self.require_layout()
        stats = self.read_statistics()
        if stats is None:
            raise GmdistError(f"store: {self.location} has no statistics yet; rerun `gmdist run` to finish it")
        return stats

    def attributes(self, layout: Layout) -> dict[str, Any]:
        return {
            "gmdist_format": FORMAT,
            "spec": layout.spec(),
            "versions": _versions(),
            "layout": self._number,
        }

    def publish(self, layout: Layout, stats: xr.Dataset | None) -> None:
        """Write what xarray reads. The root lists the statistics only while all of them are whole."""
        from gmdist.sweep.zarr_tree import build_tree

        tree, bare_root = build_tree(layout, stats, self.attributes(layout))
        self._refuse_if_overtaken()
        root = tree.pop(_ROOT)
        if stats is not None:
            self.objects.put(_ROOT, bare_root)
        for key, value in (tree | {_ROOT: root}).items():
            self.objects.put(key, value)


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}

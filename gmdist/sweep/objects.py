"""A folder or an S3 prefix as a set of objects, each written whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import obstore
from filelock import FileLock, Timeout
from obstore.exceptions import BaseError

from gmdist.errors import GmdistError

LOCK = "_layout/lock"


class Objects:
    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = None if "://" in location else Path(location)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the location travels. Each process finds its own credentials."""
        return Objects, (self.location,)

    @cached_property
    def backend(self) -> Any:
        if self.folder is None:
            return obstore.store.from_url(self.location)
        return obstore.store.LocalStore(self.folder)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            cause = str(error).splitlines()[0]
            if "No space left" in cause or "quota exceeded" in cause:
                raise GmdistError(
                    f"store: the disk that holds {self.location} is full; free some space and rerun"
                ) from None
            # A server's reply can quote the access key.
            raise GmdistError(f"store: cannot use {self.location}: {cause.partition('<')[0]}") from None

    def _is_absent(self) -> bool:
        return self.folder is not None and "backend" not in vars(self) and not self.folder.is_dir()

    def get(self, key: str) -> Any | None:
        """A buffer, or None when there is no such object."""
        with self._named_errors():
            try:
                return None if self._is_absent() else self.backend.get(key).bytes()
            except FileNotFoundError:
                return None

    def put(self, key: str, data: Any, *, must_be_new: bool = False) -> None:
        """A folder is guarded by its lock, so only a bucket enforces `must_be_new`."""
        with self._named_errors():
            mode = "create" if must_be_new and self.folder is None else "overwrite"
            self.backend.put(key, data, mode=mode, use_multipart=False)

    def sizes(self, prefix: str | None = None) -> Iterator[tuple[str, int]]:
        with self._named_errors():
            for batch in [] if self._is_absent() else self.backend.list(prefix, chunk_size=4096):
                yield from ((entry["path"], entry["size"]) for entry in batch)

    def is_unused(self) -> bool:
        """Whether nothing is here, or only what a run leaves when it is killed before its first write."""
        if self.folder is None:
            return next(self.sizes(), None) is None
        with self._named_errors():
            if not self.folder.is_dir():
                return not self.folder.exists()
            own = self.folder / Path(LOCK).parent
            return all(path == own for path in self.folder.iterdir())

    def free_bytes(self) -> float:
        if self.folder is None:
            return float("inf")
        return shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free

    @contextmanager
    def locked(self, patience: float = 0) -> Iterator[None]:
        """Keep other runs out of a folder. The system frees the lock if this process dies."""
        if self.folder is None:
            yield
            return
        lock = FileLock(self.folder / LOCK, timeout=patience, thread_local=False)
        with self._named_errors():
            (self.folder / LOCK).parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise GmdistError(f"store: another run is using {self.location}; wait for it to end") from None
        try:
            yield
        finally:
            lock.release()

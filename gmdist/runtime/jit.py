"""Numba, with the options and the disk cache that every kernel shares."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}

#: For the small helpers of kernels.
INLINE = {"forceinline": True, "error_model": "numpy"}
inline: Any = numba.njit(**INLINE)


class _NamedByContent(IndexDataCacheFile):
    """Numba numbers a function's files through an index, so workers that compile at once can swap their code."""

    def _name(self, key: Any) -> str:
        digest = hashlib.sha256(repr((key, self._source_stamp, self._version)).encode()).hexdigest()
        return self._data_name(int(digest[:16], 16))

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk only costs compiling again
            self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            return self._load_data(self._name(key))


@cache
def _sources(package: Path) -> str:
    """A digest of all the source. Numba watches only a kernel's own file, but a kernel can inline any of the rest."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _sources(Path(__file__).parents[1])
        self._cache_file = _NamedByContent(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple()


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    with suppress(RuntimeError):  # neither the install nor the home folder is writable
        compiled._cache = _Cache(function)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and keep the result on disk."""
    return _cached(numba.njit(function, nogil=True, **_OPTIONS), function)


def borrowing_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that makes no array, and so skips the atomic counting of references at each call."""
    return _cached(numba.njit(function, nogil=True, _nrt=False, **_OPTIONS), function)


def callback(function: Callable[..., Any], name: str, *arguments: Any) -> Any:
    """Compile now, as a C function that kernels call by its address. `name` must tell closures apart."""
    function.__qualname__ = name
    compiled = _cached(CFunc(function, (arguments, numba.void), {}, dict(_OPTIONS)), function)
    compiled.compile()
    return compiled

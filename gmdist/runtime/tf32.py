"""TF32, which keeps 10 bits of a float32's 23. Torch uses it for convolutions on a card unless it is told not to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_lock, _users = threading.Lock(), 0
_turned_off = ExitStack()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Products, convolutions and recurrent layers keep float32's precision.

    The settings belong to the process, so the first thread to enter changes them and the last to leave puts them back.
    """
    global _users
    with _lock:
        if not _users:
            _turned_off.enter_context(_settings_changed())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _turned_off.close()


@contextmanager
def _settings_changed() -> Iterator[None]:
    backends: Any = torch.backends
    on_cards = backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with ExitStack() as restore:
        for each in (backends.mkldnn.matmul, *reversed(on_cards)):  # parents are restored first
            restore.callback(_restore_precision, each, each.fp32_precision)
        # Torch has older switches too. Reading one raises if it disagrees with the newer, so both kinds are set.
        _switch(restore, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch(restore, lambda: backends.cudnn.allow_tf32, lambda on: setattr(backends.cudnn, "allow_tf32", on), False)
        for each in on_cards:
            each.fp32_precision = "ieee"
        yield


def _switch(restore: ExitStack, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
    with suppress(RuntimeError):  # the user has already made the two kinds disagree
        restore.callback(write, read())
        write(value)


def _restore_precision(backend: Any, precision: str) -> None:
    """A setting that followed its parent goes on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision

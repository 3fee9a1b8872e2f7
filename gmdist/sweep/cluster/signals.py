"""Putting signals off while something must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred(*signals: signal.Signals) -> Iterator[None]:
    """Python's handlers of these signals run only once this has ended. They never interrupt another thread."""
    with ExitStack() as later, ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for each in signals:
                if callable(handler := signal.getsignal(each)):
                    undo.callback(signal.signal, each, handler)
                    signal.signal(each, lambda number, _: later.callback(signal.raise_signal, number))
        yield

"""A progress bar for calls that turn out to be long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: Nothing is shown before this many seconds. A log, which cannot redraw a bar, then gets a line at this interval.
QUIET_SECONDS, _LOG_SECONDS = 3.0, 30.0
Advance = Callable[[float], None]


def no_progress(amount: float) -> None:
    """The `Advance` of work that nobody watches."""


class _Meter:
    def __init__(self, description: str, total: float) -> None:
        self._description, self._total, self._done = description, total, 0.0
        self._start = time.monotonic()
        self._next_line = self._start + QUIET_SECONDS
        self._lock = threading.Lock()
        self._bar: Any = None

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self._done)
            elif time.monotonic() >= self._next_line and 0 < self._done < self._total:
                self._show()

    def _show(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        if console.is_interactive or console.is_jupyter:
            self._bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
            self._bar.add_task(self._description, total=self._total, completed=self._done)
            self._bar.start()
            return
        share, now = self._done / self._total, time.monotonic()
        left = (now - self._start) * (1 / share - 1)
        console.print(f"{self._description}: {share:.0%} done, about {left:,.0f} s left", markup=False, highlight=False)
        self._next_line = now + _LOG_SECONDS

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


@contextmanager
def progress(description: str, total: float, shown: bool = True) -> Iterator[Advance]:
    """Gives a function that any thread calls with each amount of work that it has done. It writes to stderr."""
    meter = _Meter(description, total)
    try:
        yield meter.advance if shown else no_progress
    finally:
        meter.close()

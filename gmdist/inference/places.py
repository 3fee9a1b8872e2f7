"""Where tile steps run: in this process, or as tasks on a Dask cluster. Steps are the same in both."""

import copy
import operator
from collections.abc import Callable
from typing import Any, Protocol

from gmdist.compute import default_threads


class Place(Protocol):
    #: Threads that one step may use, and the bytes that all tiles may take (None for this machine's free memory).
    threads: int
    memory: float | None

    def share(self, value: Any, row: int) -> Any:
        """A handle on a value, for steps to read."""

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        """A handle on the result. Steps of one row of tiles run in one place."""

    def fetch(self, handle: Any) -> Any: ...


class InProcess:
    memory: float | None = None

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or default_threads()

    def share(self, value: Any, row: int) -> Any:
        return value

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        return function(*arguments)

    def fetch(self, handle: Any) -> Any:
        return handle


def _on_a_copy(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """Dask may run a task twice, so none may change its input."""
    return function(copy.deepcopy(first), *rest)


class OnCluster:
    threads = 1

    def __init__(self, client: Any, call: Callable[..., Any] = operator.call) -> None:
        """On a worker, `call(function, *arguments)` runs each step."""
        self._call = call
        client.wait_for_workers(1, timeout=300)
        workers = client.scheduler_info(n_workers=-1)["workers"]
        self._client, self._workers = client, sorted(workers)
        self.memory: float | None = sum(worker["memory_limit"] or float("inf") for worker in workers.values())

    def share(self, value: Any, row: int) -> Any:
        return self._client.scatter([value], hash=False)[0]

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        call = (_on_a_copy, function) if overwrites else (function,)
        worker = self._workers[row % len(self._workers)]
        return self._client.submit(self._call, *call, *arguments, pure=False, workers=worker, allow_other_workers=True)

    def fetch(self, handle: Any) -> Any:
        return handle.result()

"""Where tile steps run: in this process, or as tasks on a Dask cluster. Steps are the same in both."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol

from gmdist.errors import GmdistError
from gmdist.inference.card_tile import with_card_tiles
from gmdist.runtime.devices import resolve_device
from gmdist.runtime.memory import free_card_memory
from gmdist.runtime.threads import default_threads

#: How often a wait for a card's result looks whether its workers are still there.
_POLL_SECONDS = 1.0


class Place(Protocol):
    #: Threads that one step may use, and the bytes that all tiles may take (None for this machine's free memory).
    threads: int
    memory: float | None
    #: Where tiles are, and over how many cards they are spread (0 on the CPU).
    device: str
    cards: int

    def share(self, value: Any, row: int) -> Any:
        """A handle on a value, for steps to read."""

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        """A handle on the result. Steps of one row of tiles run in one place."""

    def fetch(self, handle: Any) -> Any: ...

    def results(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Of steps that may run anywhere, each a function and its arguments. They come in order, as they end."""


class InProcess:
    def __init__(self, threads: int | None = None, device: str = "cpu") -> None:
        self.threads, self.device = threads or default_threads(), device
        self.cards = int(device != "cpu")
        self.memory: float | None = free_card_memory(device) if device.startswith("cuda") else None

    def share(self, value: Any, row: int) -> Any:
        return value

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        return function(*arguments)

    def fetch(self, handle: Any) -> Any:
        return handle

    def results(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        return (function(*arguments) for function, *arguments in calls)


def _on_a_copy(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """Dask may run a task twice, so none may change its input."""
    return function(copy.deepcopy(first), *rest)


class OnCluster:
    threads, device, cards = 1, "cpu", 0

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

    def results(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        return map(self.fetch, [self.step(row, *call) for row, call in enumerate(calls)])


class OnCards(OnCluster):
    """On those of a cluster's workers that have a card. Dask may not move a step, since the others have none."""

    def __init__(self, client: Any, call: Callable[..., Any], device: str, free: dict[str, int]) -> None:
        """`free` has the free bytes on each such worker's card."""
        self._client, self._call, self._workers = client, call, sorted(free)
        self.device, self.cards = device, len(free)
        self.memory = len(free) * min(free.values())  # rows of tiles are dealt out evenly

    def _worker(self, row: int) -> list[str]:
        return [self._workers[row % len(self._workers)]]

    def share(self, value: Any, row: int) -> Any:
        self._require_workers()
        try:
            return self._client.scatter([value], workers=self._worker(row), hash=False)[0]
        except OSError:  # the scheduler had not yet noticed
            raise _lost(*self._worker(row)) from None

    def step(self, row: int, function: Callable[..., Any], *arguments: Any, overwrites: bool = False) -> Any:
        call = (with_card_tiles, _on_a_copy, function) if overwrites else (with_card_tiles, function)
        return self._client.submit(self._call, *call, *arguments, pure=False, workers=self._worker(row))

    def fetch(self, handle: Any) -> Any:
        while True:
            try:
                return handle.result(timeout=_POLL_SECONDS)
            except TimeoutError:
                if handle.status == "error":  # the step's own
                    raise
                self._require_workers()  # or a lost worker's steps would wait for ever
            except CancelledError:
                self._require_workers()
                raise

    def _require_workers(self) -> None:
        if lost := sorted(set(self._workers) - set(self._client.nthreads())):
            raise _lost(lost[0])


def _lost(worker: str) -> GmdistError:
    return GmdistError(f"cluster: lost the GPU worker {worker}, and its part of the kernel; fit or run again")


def _ask_for_card(device: str) -> int | GmdistError:
    """On a worker: the free bytes on its card, or why it has none."""
    try:
        return free_card_memory(resolve_device(device))
    except GmdistError as error:
        return error


def on_cluster(client: Any, device: object, call: Callable[..., Any] = operator.call) -> Place:
    """The workers are asked about the device, since this process need have none. "auto" is any cards that they have."""
    if str(device) == "cpu":
        return OnCluster(client, call)
    client.wait_for_workers(1, timeout=300)
    card = "cuda" if device == "auto" else str(device)
    answers = client.run(_ask_for_card, card)
    if free := {worker: answer for worker, answer in answers.items() if not isinstance(answer, GmdistError)}:
        return OnCards(client, call, card, free)
    if device == "auto":
        return OnCluster(client, call)
    cause = str(next(iter(answers.values()))).removeprefix("device: ")
    raise GmdistError(f"device: no worker of the cluster has it. On one of them, {cause}")

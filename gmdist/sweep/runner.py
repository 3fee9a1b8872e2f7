"""Plain Dask futures, with few in flight, and a clear error when the cluster fails."""

import asyncio
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker
from distributed.comm import CommClosedError

from gmdist.errors import GmdistError

Item = TypeVar("Item")
Tag = TypeVar("Tag")

_IN_FLIGHT_PER_THREAD = 3
_POLL_SECONDS = 1.0


class _Opaque:
    """Keeps Dask from searching an argument for keys and futures."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(function: Callable[[Any, Any], Any], shared: _Opaque, item: _Opaque) -> tuple[Any, GmdistError | None]:
    try:
        return function(shared.value, item.value), None
    except GmdistError as error:  # returned, or the worker would log a traceback for it
        return None, error


def _same(value: _Opaque) -> _Opaque:
    return value


class Runner:
    def __init__(
        self,
        client: Client,
        device: str = "auto",
        patience: str = "5 minutes",
        tend: Callable[[bool], None] = lambda _: None,
        workers_to_come: int = 1,
    ) -> None:
        """It gives up after `patience` with no worker, and calls `tend` about once a second with whether it has one."""
        self.client, self.device, self._tend = client, device, tend
        self.threads, self._workers_to_come = 0, workers_to_come
        configured = dask.config.get("distributed.scheduler.no-workers-timeout", None)
        self._patience = float(parse_timedelta(configured or patience))
        self._polled = self._last_worker = time.monotonic()

    def expected_threads(self) -> int:
        with self._named_errors():
            return max(self._poll(), self._workers_to_come)

    def wait_for_a_worker(self) -> None:
        with self._named_errors():
            while not self._poll():
                time.sleep(0.05 if time.monotonic() - self._last_worker < 10 else _POLL_SECONDS)

    def on_every_worker(self, function: Callable[[Any], Any], shared: Any) -> list[Any]:
        with self._named_errors():
            replies = self.client.run(
                _call, lambda value, _: function(value), _Opaque(shared), _Opaque(None), on_error="ignore"
            )
        for _, error in replies.values():
            if error is not None:
                raise error
        return [result for result, _ in replies.values()]

    def map(
        self,
        function: Callable[[Any, Item], Any],
        shared: Any,
        items: Iterable[tuple[Item, Tag]],
        *,
        in_order: bool = False,
    ) -> Generator[tuple[Any, Tag], None, None]:
        """`function(shared, item)` with its tag, as each finishes. Items are taken only as there is room.

        `in_order` leaves a result on its worker until its turn comes, so that large ones do not pile up here.
        """
        pending, finished = iter(items), queue.SimpleQueue[Future]()
        flying: dict[Future, Tag] = {}
        name, submitted = function.__name__, 0
        with self._named_errors():
            # A task, not scattered data, so that it outlives the worker that holds it.
            common = self.client.submit(_same, _Opaque(shared), pure=False)
            try:
                while True:
                    while len(flying) < _IN_FLIGHT_PER_THREAD * (self.threads + 1) and (entry := next(pending, None)):
                        submitted += 1
                        key = f"{name}-{str(common.key)[-12:]}{submitted:020x}"
                        future = self.client.submit(
                            _call, function, common, _Opaque(entry[0]), key=key, priority=-submitted
                        )
                        flying[future] = entry[1]
                        if in_order:
                            finished.put(future)
                        else:
                            future.add_done_callback(finished.put)
                    if not flying:
                        return
                    if time.monotonic() - self._polled > _POLL_SECONDS:
                        self._poll()
                    with suppress(queue.Empty):
                        future = finished.get(timeout=_POLL_SECONDS)
                        result, error = self._result(future)
                        if error is not None:
                            raise error
                        tag = flying.pop(future)
                        future.release()  # or it would run again if its worker died
                        yield result, tag
            finally:
                for future in (*flying, common):
                    future.release()

    def _result(self, future: Future) -> Any:
        """A finished task's worker may die before its result is fetched, so the cluster is tended meanwhile."""

        async def fetched() -> Any:
            return await future

        assert self.client.loop is not None
        fetching = asyncio.run_coroutine_threadsafe(fetched(), self.client.loop.asyncio_loop)  # type: ignore[attr-defined]
        while not wait([fetching], _POLL_SECONDS).done:
            self._poll()
        return fetching.result()

    def _poll(self) -> int:
        self._polled = time.monotonic()
        if self.client.status != "running":
            raise CancelledError
        try:
            self.threads = sum(self.client.nthreads().values())
        except OSError:
            raise CancelledError from None
        self._tend(bool(self.threads))
        if self.threads:
            self._last_worker = self._polled
        elif self._polled - self._last_worker > self._patience:
            raise GmdistError(
                f"cluster: it has had no worker for {self._patience:g} s; start some, or raise "
                "DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT, then rerun"
            )
        return self.threads

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise GmdistError(
                f"cluster: a task killed its worker {error.allowed_failures + 1} times; it may need more memory "
                "or walltime than a worker has. Finished chunks are kept, so rerun once that is mended"
            ) from None
        except Exception as error:
            # A call in flight is cut off before the client's status changes.
            if isinstance(error, CancelledError | CommClosedError) or self.client.status != "running":
                raise GmdistError("cluster: lost the scheduler; finished chunks are kept, so rerun to go on") from None
            raise

"""Which of a cluster's workers have a GPU. Each is asked once, since workers differ, and come and go."""

import asyncio
import os
import time
from collections.abc import Collection

from distributed import Client, Future, Scheduler, get_worker

from gmdist.errors import GmdistError
from gmdist.runtime.devices import resolve_device
from gmdist.sweep.routing import NoGpuError

#: A worker with a GPU gives itself this Dask resource, which tasks then ask for. It is a label, and limits nothing.
GPU_RESOURCE = "gmdist-gpu"
_PLENTY = 10**6
_BEFORE_ANY_TASK = 10**9
_ANSWER_SECONDS = 2
#: Workers that may fail with their card and leave, for each card asked for, before a queue is given up.
_FRUITLESS_ROUNDS = 3


def _offer_gpu() -> tuple[bool, str]:
    """On a worker: whether it has a GPU, and the error if it has tried one in vain."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # this answer needs no torch
        return False, ""
    try:
        resolve_device("cuda")
    except GmdistError as error:
        return False, str(error)
    worker = get_worker()
    if GPU_RESOURCE not in worker.state.total_resources:
        labelling = worker.set_resources(**{GPU_RESOURCE: _PLENTY})
        asyncio.run_coroutine_threadsafe(labelling, worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]
    return True, ""


def _give_waiting_tasks(address: str, dask_scheduler: Scheduler) -> None:
    """Tasks whose GPU has left wait for another, but Dask offers them only as a worker arrives, before its label."""
    if worker := dask_scheduler.workers.get(address):
        waiting = dask_scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
        dask_scheduler.transitions(waiting, f"{GPU_RESOURCE}-{time.time()}")


class GpuWorkers:
    def __init__(self, client: Client, patience: float) -> None:
        """If the last worker with a GPU leaves while others stay, another has `patience` seconds to arrive."""
        self._client, self._patience = client, patience
        self._asking: dict[str, Future] = {}
        self._has_gpu: dict[str, bool] = {}
        #: The workers that have tried a card in vain, even if they have left since, and the last one's error.
        self._failed: set[str] = set()
        self._error = "device: 'cuda' cannot be used here (no worker sees a GPU); start one that does, or use 'cpu'"
        self._is_empty, self._has_had_gpu = True, False
        self._waiting_since: float | None = None

    @property
    def count(self) -> int:
        return sum(self._has_gpu.values())

    @property
    def unanswered(self) -> int:
        return len(self._asking)

    def update(self, workers: Collection[str]) -> None:
        """Ask the new ones among these workers, and take any answers. It never waits, since torch loads slowly."""
        self._has_gpu = {worker: answer for worker, answer in self._has_gpu.items() if worker in workers}
        for worker, future in list(self._asking.items()):
            if worker in workers:
                if not future.done():
                    continue
                try:
                    self._has_gpu[worker], error = future.result(timeout=_ANSWER_SECONDS)
                except TimeoutError:  # it has died since it answered, as the next list will show
                    continue
                if error:
                    self._failed.add(worker)
                    self._error = error
                if self._has_gpu[worker] and self._has_had_gpu:
                    self._client.run_on_scheduler(_give_waiting_tasks, worker)
            self._asking.pop(worker).release()
        for worker in workers:
            if worker not in self._has_gpu and worker not in self._asking:
                self._asking[worker] = self._client.submit(
                    _offer_gpu, workers=[worker], priority=_BEFORE_ANY_TASK, pure=False
                )
        self._is_empty, self._has_had_gpu = not workers, self._has_had_gpu or self.count > 0
        if self.count or self._is_empty:  # with no worker at all, as in a queue, the runner's own patience holds
            self._waiting_since = None

    def require_hope(self, gpus_to_come: int, *, expects_workers: bool) -> None:
        """For a run with only GPUs' work left. Raises NoGpuError unless a worker has one, or may soon.

        Workers connect in any order, so there is hope until all the `gpus_to_come` have been tried.
        """
        if self.count or self._is_empty:
            return
        if not (self._has_had_gpu or self._asking):
            failed_here = len(self._failed & self._has_gpu.keys())
            failed_and_left = len(self._failed) - failed_here
            all_tried = failed_here >= gpus_to_come and not expects_workers
            # A queue that runs only some of the jobs at a time always has another to offer.
            if all_tried or failed_and_left >= _FRUITLESS_ROUNDS * gpus_to_come:
                raise NoGpuError(self._error)
        if expects_workers:  # a queue takes as long as it takes
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > self._patience:
            raise self.gone()

    def gone(self) -> NoGpuError:
        if self._failed and not self._has_had_gpu:
            return NoGpuError(self._error)
        return NoGpuError(
            f"cluster: it has had no worker with a GPU for {self._patience:g} s; start one, then rerun. "
            "Finished chunks are kept"
        )

"""This machine's cores and GPUs, and the workers that a run starts on them. Nothing here opens a CUDA context."""

import itertools
import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from dask.system import CPU_COUNT

from gmdist.errors import GmdistError
from gmdist.sweep.cluster.options import Options
from gmdist.sweep.plan import Plan
from gmdist.sweep.routing import NoGpuError


@dataclass(frozen=True)
class Machine:
    device: str
    #: How many workers there are, unless there are more GPUs than that.
    workers: int
    #: The GPUs that get a worker, as CUDA_VISIBLE_DEVICES names them.
    gpus: tuple[str, ...] = ()
    cores_per_gpu: float = 0

    @classmethod
    def of(cls, options: Options) -> Self:
        """`--workers` counts the GPUs of a cuda cluster, and all the workers of a local one."""
        device, is_cuda = options.worker_device, options.cluster == "cuda"
        workers = CPU_COUNT if is_cuda else options.workers or CPU_COUNT
        if device == "cpu":
            return cls(device, workers)
        gpus = _found_by_nvml() if is_cuda else _found_by_torch()
        if not gpus:
            if is_cuda or device == "cuda":
                raise _unusable("no GPU is visible", "run where there is one, or use the CPU")
            return cls("cpu", workers)
        if is_cuda and (options.workers or 0) > len(gpus):
            raise GmdistError(
                f"workers: a cuda cluster has one for each GPU, and this machine shows {len(gpus)}; "
                "ask for no more, or leave it out. The other cores get workers in any case"
            )
        return cls(device, workers, gpus[: options.workers], CPU_COUNT / len(gpus))

    def routed(self, plan: Plan) -> Plan:
        return plan.routed(self.device, self.cores_per_gpu)


def _unusable(cause: str, fix: str) -> NoGpuError:
    return NoGpuError(f"device: 'cuda' cannot be used here ({cause}); {fix}")


def _found_by_nvml() -> tuple[str, ...]:
    """Torch takes a second to load, which a run that turns out to need no GPU must not pay."""
    if not (find_spec("dask_cuda") and find_spec("pynvml")):
        raise _unusable("--cluster cuda needs dask-cuda", "install gmdist with its [cuda] extra")
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise _unusable(str(error), "run where there is a GPU and its driver, or use --cluster local") from None

    def is_there(name: str) -> bool:
        return int(name) < count if name.isdigit() else name.startswith(("GPU-", "MIG-"))

    return tuple(itertools.takewhile(is_there, _names(count)))  # CUDA too stops at the first that is not


def _found_by_torch() -> tuple[str, ...]:
    import torch

    count = torch.cuda.device_count()
    return _names(count)[:count]


def _names(count: int) -> tuple[str, ...]:
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return tuple(dict.fromkeys(name.strip() for name in names.split(",")))  # each once

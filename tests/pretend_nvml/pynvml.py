"""NVML, as much of it as dask-cuda, Dask and gmdist call, for a machine with PRETEND_NVML_CARDS cards."""

import os
from types import SimpleNamespace

NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE = 0, 1
_MEMORY = 16 * 2**30


class NVMLError(Exception):
    pass


class _NeverRaised(NVMLError):
    pass


NVMLError_DriverNotLoaded = NVMLError_LibraryNotFound = NVMLError_NotFound = _NeverRaised
NVMLError_NotSupported = NVMLError_Unknown = _NeverRaised


def nvmlInit():
    if "PRETEND_NVML_CARDS" not in os.environ:
        raise NVMLError_LibraryNotFound("NVML Shared Library Not Found")


def nvmlDeviceGetCount():
    return int(os.environ["PRETEND_NVML_CARDS"])


def nvmlDeviceGetHandleByIndex(index):
    if int(index) >= nvmlDeviceGetCount():
        raise NVMLError("Invalid Argument")
    return int(index)


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}"


def nvmlDeviceGetName(handle):
    return "Pretend card"


def nvmlDeviceGetMigMode(handle):
    return [NVML_DEVICE_MIG_DISABLE] * 2


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=_MEMORY, free=_MEMORY, used=0)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=0, memory=0)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return []


def nvmlDeviceGetCpuAffinity(handle, words):
    mask = sum(1 << core for core in os.sched_getaffinity(0))
    return [(mask >> 64 * word) % 2**64 for word in range(words)]


def nvmlSystemGetDriverVersion():
    return "999.0"

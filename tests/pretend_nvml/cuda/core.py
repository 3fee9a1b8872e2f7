"""The one call that dask-cuda makes of cuda-core, to open a context in each of its workers."""


class Device:
    def set_current(self):
        import torch

        torch.zeros(1, device="cuda")

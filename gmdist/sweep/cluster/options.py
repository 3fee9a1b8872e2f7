"""Where a run's work is done. None of it changes a result, except the kind of device."""

import re
from dataclasses import dataclass

from gmdist.errors import GmdistError, suggest, whole_number

_KINDS = ("local", "cuda", "slurm")
_DEVICES = ("cpu", "cuda", "auto")


@dataclass(frozen=True)
class Options:
    cluster: str = "local"
    workers: int | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.cluster not in _KINDS and not re.fullmatch(r"((tcp|tls|wss?)://)?[\w.\[\]:-]+:\d+", self.cluster):
            fix = suggest(self.cluster, [*_KINDS, "tcp://HOST:PORT"])
            raise GmdistError(f"cluster: {self.cluster!r} is neither a kind of cluster nor an address; {fix}")
        if self.workers is not None:
            whole_number("workers", self.workers, 1, 100_000)
            if self.cluster not in _KINDS:
                raise GmdistError("workers: a running scheduler has its own workers; leave it out")
        if self.device not in (None, *_DEVICES):
            raise GmdistError(f"device: {self.device!r} is unknown; {suggest(str(self.device), _DEVICES)}")
        if self.cluster == "cuda" and self.device == "cpu":
            raise GmdistError("device: a cuda cluster is for this machine's GPUs; use --cluster local for the CPU")

    @property
    def is_on_this_machine(self) -> bool:
        return self.cluster in ("local", "cuda")

    @property
    def worker_device(self) -> str:
        """With "cuda", a GPU gets all that it can draw, and with "auto" what it is expected to draw clearly sooner."""
        if self.cluster == "slurm" and self.device is None:
            from gmdist.sweep.cluster.slurm.jobs import asks_for_gpus

            return "auto" if asks_for_gpus() else "cpu"
        return self.device or ("cpu" if self.cluster == "local" else "auto")

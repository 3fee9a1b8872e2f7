"""Where a run's work is done. None of it changes a result, except the kind of device."""

import re
from dataclasses import dataclass

from gmdist.compute import resolve_device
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
            raise GmdistError("device: a cuda cluster has one worker for each GPU; use --cluster local for the CPU")
        if self.cluster == "cuda" or (self.cluster, self.device) == ("local", "cuda"):
            resolve_device("cuda")

    @property
    def worker_device(self) -> str:
        return self.device or {"local": "cpu", "cuda": "cuda"}.get(self.cluster, "auto")

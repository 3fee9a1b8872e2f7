"""Which device to compute on, and with how many threads."""

import os
import sys

from gmdist.errors import GmdistError


def resolve_device(device: object) -> str:
    """The device's name, once it is known to work. "auto" is this process's GPU if it has one."""
    if device == "cpu":
        return "cpu"
    import torch

    try:
        resolved = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else str(device))
        torch.zeros(1, dtype=torch.float64, device=resolved)
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise GmdistError(
            f"device: {str(device)!r} cannot be used here ({cause}); run where there is one, or use 'cpu'"
        ) from None
    return "cpu" if resolved.type == "cpu" else str(resolved)


def default_threads() -> int:
    """Torch's setting, or what it would be, without the second that loading torch takes."""
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(wanted), 1) if wanted.isdigit() else cores

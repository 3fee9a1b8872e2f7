"""Torch's, NumPy's and Python's global generators, from which users' modules initialise themselves."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

#: Torch's CPU generator is a Mersenne Twister. Its saved state has this many words, each stored in 64 bits, after
#: this many bytes of seed and position.
_MERSENNE_WORDS, _MERSENNE_OFFSET = 624, 24
_GLOBAL_GENERATORS = threading.Lock()


@contextmanager
def borrowed_generators(device: str) -> Iterator[None]:
    """They are lent to one caller at a time."""
    devices = [] if device == "cpu" else [torch.device(device)]
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


def key_generators(key: list[int], device: str) -> int:
    """`manual_seed` keeps 32 bits on the CPU, so blocks would collide. The whole state is set instead."""
    words = np.random.Philox(key).random_raw(_MERSENNE_WORDS + 4)  # the last four are the other seeds
    seed = int(words[-1])
    state = torch.Generator().manual_seed(seed).get_state()
    state.numpy()[_MERSENNE_OFFSET:].view(np.uint64)[:_MERSENNE_WORDS] = words[:_MERSENNE_WORDS] >> np.uint64(32)
    torch.set_rng_state(state)
    if device != "cpu":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    random.seed(int(words[-2]))
    np.random.seed(words[-4:-2].view(np.uint32))  # noqa: NPY002
    return seed


def places_of_other_generators() -> tuple[Any, Any]:
    _, words, position, *_ = np.random.get_state()  # noqa: NPY002
    return random.getstate(), (np.asarray(words).tobytes(), position)

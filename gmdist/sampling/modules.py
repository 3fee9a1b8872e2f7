"""Draws of any torch.nn.Module, each built afresh by its own factory."""

import hashlib
import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from gmdist.compute import one_torch_thread, require_memory, resolve_device
from gmdist.errors import GmdistError, suggest, whole_number
from gmdist.sampling.ensemble import MAX_SAMPLES, MAX_SEED

#: Generators are keyed afresh after this many modules.
BLOCK = 80
_MERSENNE_WORDS, _MERSENNE_OFFSET = 624, 24
_GLOBAL_GENERATORS = threading.Lock()


def as_batch(inputs: Any) -> Tensor:
    try:
        batch = inputs.detach() if isinstance(inputs, Tensor) else torch.from_numpy(np.array(inputs))
    except (TypeError, ValueError):
        raise GmdistError("inputs: must be an array of numbers whose first axis is the batch") from None
    if batch.ndim < 1 or not batch.numel() or not batch.isfinite().all():
        raise GmdistError(
            f"inputs: must be finite numbers whose first axis is the batch; got shape {tuple(batch.shape)}"
        )
    return batch


@contextmanager
def _borrowed_generators(device: str) -> Iterator[None]:
    """Modules initialise themselves from the global generators, so those are lent to one caller at a time."""
    devices = [] if device == "cpu" else [torch.device(device)]
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


def _key_generators(key: list[int], device: str) -> int:
    """`manual_seed` keeps 32 bits on the CPU, so blocks would collide. The whole state is set instead."""
    words = np.random.Philox(key).random_raw(_MERSENNE_WORDS + 4)
    seed = int(words[-1])
    state = torch.Generator().manual_seed(seed).get_state()
    state.numpy()[_MERSENNE_OFFSET:].view(np.uint64)[:_MERSENNE_WORDS] = words[:_MERSENNE_WORDS] >> np.uint64(32)
    torch.set_rng_state(state)
    if device != "cpu":
        torch.cuda.default_generators[torch.device(device).index or torch.cuda.current_device()].manual_seed(seed)
    random.seed(int(words[-2]))
    np.random.seed(words[-4:-2].view(np.uint32))  # noqa: NPY002
    return seed


@dataclass(frozen=True, eq=False)
class ModuleEnsemble:
    factory: Callable[..., nn.Module]
    batch: Tensor
    seed: int
    record: tuple[str, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def draw(self, wanted: range, device: str = "cpu") -> dict[str, np.ndarray]:
        """Arrays over (sample, input[, unit])."""
        own = hashlib.sha256(json.dumps(self.arguments, sort_keys=True, default=repr).encode()).digest()
        result: dict[str, np.ndarray] = {}
        with _borrowed_generators(device), one_torch_thread(), torch.inference_mode():
            for start in range(wanted.start // BLOCK * BLOCK, wanted.stop, BLOCK):
                seed = _key_generators([int.from_bytes(own, "little"), start // BLOCK, self.seed], device)
                for name, values in self._block(min(BLOCK, wanted.stop - start), seed, device).items():
                    if name not in result:
                        require_memory("n", 8.0 * len(wanted) * values[0].size, name, "draw fewer, or run a sweep")
                        result[name] = np.empty((len(wanted), *values.shape[1:]))
                    kept = values[max(wanted.start - start, 0) :]
                    result[name][max(start - wanted.start, 0) :][: len(kept)] = kept
        if result["output"].shape[2] == 1:
            result["output"] = result["output"][..., 0]
        return result

    def _block(self, count: int, seed: int, device: str) -> dict[str, np.ndarray]:
        kept: dict[str, list[Tensor]] = {name: [] for name in ("output", *self.record)}
        previous, rows = None, len(self.batch)

        def keep(name: str, _: object, __: object, value: Any) -> None:
            value = value[0] if isinstance(value, tuple) else value  # attention and recurrent layers return more
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise GmdistError(f"{name}: must be a tensor with one row for each of the {rows} inputs; got {found}")
            kept[name].append(value if name == "output" else value.clone())  # an in-place activation may follow

        for _ in range(count):
            module = self.factory(**self.arguments)
            if not isinstance(module, nn.Module):
                raise GmdistError(f"factory: must return a torch.nn.Module, not {type(module).__name__}")
            if module is previous or torch.initial_seed() != seed:
                raise GmdistError(
                    "factory: every draw would be the same; build a new module each time, and set no seed"
                )
            if previous is None:
                dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
                batch = self.batch.to(device, dtype if self.batch.is_floating_point() else None)
            previous = module
            for name in self.record:
                _submodule(module, name).register_forward_hook(partial(keep, name))
            keep("output", None, None, (module if device == "cpu" else module.to(device))(batch.clone()))
        for name, values in kept.items():
            if len(values) != count or len({value.shape for value in values}) > 1:
                raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        return {
            name: torch.stack(values).reshape(count, rows, -1).double().cpu().numpy() for name, values in kept.items()
        }


def _submodule(module: nn.Module, name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        names = [each for each, _ in module.named_modules() if each]
        raise GmdistError(f"record: the module has no submodule {name!r}; {suggest(name, names)}") from None


def dims_of(name: str, ndim: int) -> tuple[str, ...]:
    return ("input", "unit" if name == "output" else f"{name}_unit")[:ndim]


def checked_record(record: Sequence[str]) -> tuple[str, ...]:
    names = (record,) if isinstance(record, str) else tuple(dict.fromkeys(record))
    for name in names:
        taken = ("output", "sample", "input", "unit", "n_samples", "zarr.json", *(f"{each}_unit" for each in names))
        if not name.strip(".") or "/" in name or not name.isprintable() or name in taken:
            raise GmdistError(f"record: {name!r} cannot name a variable of the draws; rename that submodule")
    return names


def sample_module(
    factory: Callable[[], nn.Module],
    n: int,
    *,
    inputs: Any,
    seed: int = 0,
    record: Sequence[str] = (),
    device: object = "cpu",
) -> xr.Dataset:
    """Build `n` modules, and evaluate each on the batch `inputs`, in the mode that `factory` leaves it in.

    `output` is over (sample, input), and `unit` too if there are several outputs. Each submodule named in `record`
    adds a variable of that name. The caller's random state is left as it was.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise GmdistError("factory: must be a function that builds a new module, such as `lambda: MyModel(8)`")
    ensemble = ModuleEnsemble(
        factory, as_batch(inputs), whole_number("seed", seed, 0, MAX_SEED), checked_record(record)
    )
    values = ensemble.draw(range(whole_number("n", n, 1, MAX_SAMPLES)), resolve_device(device))
    return xr.Dataset(
        {
            name: (("sample", *dims_of(name, array.ndim - 1)), array, {"long_name": long_name(name)})
            for name, array in values.items()
        },
        {"input": np.arange(len(ensemble.batch))},
    )


def long_name(name: str) -> str:
    return "output of the module" if name == "output" else f"output of the submodule {name}"

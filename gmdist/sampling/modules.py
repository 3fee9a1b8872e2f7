"""Draws of any torch.nn.Module, each built afresh by its own factory."""

import copy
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
from gmdist.sampling.module_inputs import ModuleInputs, as_module_inputs
from gmdist.sampling.repeats import refuse_repeats, stretch_digests

#: Generators are keyed afresh after this many modules.
BLOCK = 80
_MERSENNE_WORDS, _MERSENNE_OFFSET = 624, 24
#: This many equal draws of equal modules are no accident.
_ENOUGH_TO_TELL = 40
#: Whether autograd is on for the factory and for the forward pass. Off is quickest; on is tried if the code needs it.
_AUTOGRAD = ((False, False), (False, True), (True, True))
_ALL_THE_SAME = "factory: every draw would be the same; build a new module each time, and set no seed"
_GLOBAL_GENERATORS = threading.Lock()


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
    inputs: ModuleInputs
    seed: int
    record: tuple[str, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def draw(self, wanted: range, device: str = "cpu") -> dict[str, np.ndarray]:
        """Arrays over (sample, input[, unit])."""
        own = hashlib.sha256(json.dumps(self.arguments, sort_keys=True, default=repr).encode()).digest()
        result: dict[str, np.ndarray] = {}
        with _borrowed_generators(device), one_torch_thread(), torch.inference_mode(False):
            for start in range(wanted.start // BLOCK * BLOCK, wanted.stop, BLOCK):
                key = [int.from_bytes(own, "little"), start // BLOCK, self.seed]
                for name, values in self._block(min(BLOCK, wanted.stop - start), key, device).items():
                    if name not in result:
                        require_memory("n", 8.0 * len(wanted) * values[0].size, name, "draw fewer, or run a sweep")
                        result[name] = np.empty((len(wanted), *values.shape[1:]))
                    kept = values[max(wanted.start - start, 0) :]
                    result[name][max(start - wanted.start, 0) :][: len(kept)] = kept
        if result["output"].shape[2] == 1:
            result["output"] = result["output"][..., 0]
        return result

    def _block(self, count: int, key: list[int], device: str) -> dict[str, np.ndarray]:
        for autograd in _AUTOGRAD[:-1]:
            try:
                return self._varied_block(count, key, device, autograd)
            except RuntimeError as error:
                if "grad" not in str(error):
                    raise
        return self._varied_block(count, key, device, _AUTOGRAD[-1])

    def _varied_block(
        self, count: int, key: list[int], device: str, autograd: tuple[bool, bool]
    ) -> dict[str, np.ndarray]:
        """Equal outputs alone are no fault: a last layer may start at zero, and a narrow network may be dead."""
        if key[1] == 0:  # the first block
            self._refuse_seeding(key, device, autograd[0])
        values = self._run(count, key, device, autograd)
        if count > 1 and all(map(_is_constant, values.values())):
            states: set[bytes] = set()
            more = self._run(_ENOUGH_TO_TELL, key, device, autograd, states)
            if len(states) == 1 and all(map(_is_constant, more.values())):
                raise GmdistError(_ALL_THE_SAME)
        return values

    def _refuse_seeding(self, key: list[int], device: str, autograd: bool) -> None:
        """A generator that the factory seeds ends in the same place, wherever it started."""
        places = []
        for start in (1, 2):
            next(self._modules(1, [*key, start], device, autograd))
            places.append(_places_of_other_generators())
        if any(one == other for one, other in zip(*places, strict=True)):
            raise GmdistError(_ALL_THE_SAME)

    def _run(
        self, count: int, key: list[int], device: str, autograd: tuple[bool, bool], states: set[bytes] | None = None
    ) -> dict[str, np.ndarray]:
        """`states`, if given, collects a digest of each module's parameters and buffers."""
        kept: dict[str, list[Tensor]] = {name: [] for name in ("output", *self.record)}
        rows = self.inputs.rows

        def keep(name: str, _: object, __: object, value: Any) -> None:
            value = value[0] if isinstance(value, tuple) else value  # attention and recurrent layers return more
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise GmdistError(f"{name}: must be a tensor with one row for each of the {rows} inputs; got {found}")
            kept[name].append(value.detach().clone())  # an in-place activation may follow

        for number, module in enumerate(self._modules(count, key, device, autograd[0])):
            if number == 0:
                dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
                inputs = self.inputs.mapped(partial(_placed, device, dtype))
            if states is not None:
                states.add(_state_digest(module))
            for name in self.record:
                _submodule(module, name).register_forward_hook(partial(keep, name))
            own = inputs.mapped(Tensor.clone)
            with torch.set_grad_enabled(autograd[1]):
                output = (module if device == "cpu" else module.to(device))(*own.positional, **own.keywords)
            keep("output", None, None, output)
        for name, values in kept.items():
            if len(values) != count or len({value.shape for value in values}) > 1:
                raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        return {
            name: torch.stack(values).reshape(count, rows, -1).double().cpu().numpy() for name, values in kept.items()
        }

    def _modules(self, count: int, key: list[int], device: str, autograd: bool) -> Iterator[nn.Module]:
        seed, previous = _key_generators(key, device), None
        for _ in range(count):
            with torch.set_grad_enabled(autograd):
                # A copy each time, since a factory may change a list or a table that it is given.
                module = self.factory(**copy.deepcopy(self.arguments) if self.arguments else {})
            if not isinstance(module, nn.Module):
                raise GmdistError(f"factory: must return a torch.nn.Module, not {type(module).__name__}")
            if module is previous or torch.initial_seed() != seed:
                raise GmdistError(_ALL_THE_SAME)
            yield (previous := module)


def _places_of_other_generators() -> tuple[Any, Any]:
    _, words, position, *_ = np.random.get_state()  # noqa: NPY002
    return random.getstate(), (np.asarray(words).tobytes(), position)


def _placed(device: str, dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _is_constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _state_digest(module: nn.Module) -> bytes:
    tensors = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    return hashlib.sha256(b"".join(each.detach().double().cpu().numpy().tobytes() for each in tensors)).digest()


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
    """Build `n` modules, and evaluate each on `inputs`, in the mode that `factory` leaves it in.

    `inputs` is a batch, a tuple of positional arguments or a dict of keywords.
    `output` is over (sample, input), and `unit` too if there are several outputs. Each submodule named in `record`
    adds a variable of that name. The caller's random state is left as it was.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise GmdistError("factory: must be a function that builds a new module, such as `lambda: MyModel(8)`")
    ensemble = ModuleEnsemble(
        factory, as_module_inputs(inputs), whole_number("seed", seed, 0, MAX_SEED), checked_record(record)
    )
    values = ensemble.draw(range(whole_number("n", n, 1, MAX_SAMPLES)), resolve_device(device))
    if n >= _ENOUGH_TO_TELL and all(map(_is_constant, values.values())) and values["output"].any():
        raise GmdistError(f"factory: all {n:,} draws are the same; nothing random reaches the output, so set no seed")
    refuse_repeats(stretch_digests(values["output"]))
    return xr.Dataset(
        {
            name: (("sample", *dims_of(name, array.ndim - 1)), array, {"long_name": long_name(name)})
            for name, array in values.items()
        },
        {"input": np.arange(ensemble.inputs.rows)},
    )


def long_name(name: str) -> str:
    return "output of the module" if name == "output" else f"output of the submodule {name}"

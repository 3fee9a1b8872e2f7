"""Draws of any torch.nn.Module, each built afresh by its own factory."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from gmdist.errors import GmdistError, suggest, whole_number
from gmdist.runtime.devices import resolve_device
from gmdist.runtime.memory import require_memory
from gmdist.runtime.tf32 import without_tf32
from gmdist.runtime.threads import one_torch_thread
from gmdist.sampling.ensemble import MAX_SAMPLES, MAX_SEED
from gmdist.sampling.modules.global_generators import borrowed_generators, key_generators, places_of_other_generators
from gmdist.sampling.modules.inputs import ModuleInputs, as_module_inputs
from gmdist.sampling.modules.repeats import refuse_repeats, stretch_digests

#: Generators are keyed afresh after this many modules.
BLOCK = 80
#: This many equal draws of equal modules are no accident.
_ENOUGH_TO_TELL = 40
_ALL_THE_SAME = "factory: every draw would be the same; build a new module each time, and set no seed"
_SETS_A_SEED = "factory: it or its module sets a seed, so every draw would be the same or would ignore `seed`; set none"


class _Mode(NamedTuple):
    """How a module is run. The defaults are quickest and change nothing; each is given up if the code fails."""

    autograd_in_forward: bool = False
    autograd_in_factory: bool = False
    #: Whether floating inputs get the type of the parameters.
    casts: bool = False

    def after(self, error: Exception) -> "_Mode | None":
        """The mode to try next, if there is one."""
        if isinstance(error, RuntimeError) and "grad" in str(error) and not self.autograd_in_factory:
            return self._replace(autograd_in_forward=True, autograd_in_factory=self.autograd_in_forward)
        if self.casts or isinstance(error, GmdistError):
            return None
        return _Mode(casts=True)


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
        mode = _Mode()
        precision = nullcontext() if device == "cpu" else without_tf32()
        with borrowed_generators(device), precision, one_torch_thread(), torch.inference_mode(False), torch.no_grad():
            for start in range(wanted.start // BLOCK * BLOCK, wanted.stop, BLOCK):
                key = [int.from_bytes(own, "little"), start // BLOCK, self.seed]
                block, mode = self._block(min(BLOCK, wanted.stop - start), key, device, mode)
                for name, values in block.items():
                    if name not in result:
                        require_memory("n", 8.0 * len(wanted) * values[0].size, name, "draw fewer, or run a sweep")
                        result[name] = np.empty((len(wanted), *values.shape[1:]))
                    first = max(start, wanted.start)  # the first block may begin before what is wanted
                    kept, row = values[first - start :], first - wanted.start
                    result[name][row : row + len(kept)] = kept
        if result["output"].shape[2] == 1:
            result["output"] = result["output"][..., 0]
        return result

    def _block(self, count: int, key: list[int], device: str, mode: _Mode) -> tuple[dict[str, np.ndarray], _Mode]:
        """Its values, and the first mode that worked."""
        while True:
            try:
                return self._varied_block(count, key, device, mode), mode
            except Exception as error:
                if (another := mode.after(error)) is None:
                    raise
                mode = another

    def _varied_block(self, count: int, key: list[int], device: str, mode: _Mode) -> dict[str, np.ndarray]:
        """Equal outputs alone are no fault: a last layer may start at zero, and a narrow network may be dead."""
        if key[1] == 0:  # the first block
            self._refuse_seeding(key, device, mode)
        values = self._run(count, key, device, mode)
        if count > 1 and all(map(_is_constant, values.values())):
            states: set[bytes] = set()
            more = self._run(_ENOUGH_TO_TELL, key, device, mode, states)
            if len(states) == 1 and all(map(_is_constant, more.values())):
                raise GmdistError(_ALL_THE_SAME)
        return values

    def _refuse_seeding(self, key: list[int], device: str, mode: _Mode) -> None:
        """A generator that the user's code seeds ends in the same place, wherever it started."""
        places = []
        for start in (1, 2):
            self._run(1, [*key, start], device, mode)
            places.append(places_of_other_generators())
        if any(one == other for one, other in zip(*places, strict=True)):
            raise GmdistError(_SETS_A_SEED)

    def _run(
        self, count: int, key: list[int], device: str, mode: _Mode, states: set[bytes] | None = None
    ) -> dict[str, np.ndarray]:
        """`states`, if given, collects a digest of each module's parameters and buffers."""
        kept: dict[str, list[Tensor]] = {name: [] for name in ("output", *self.record)}
        rows = self.inputs.rows

        def keep(name: str, _: object, __: object, value: Any) -> None:
            value = value[0] if isinstance(value, tuple) else value  # attention and recurrent layers return more
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise GmdistError(f"{name}: must be a tensor with one row for each of the {rows} inputs; got {found}")
            value = value.detach() if value.requires_grad else value
            kept[name].append(value if name == "output" else value.clone())  # an in-place activation may follow

        for number, module in enumerate(self._modules(count, key, device, mode.autograd_in_factory)):
            if number == 0:
                dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
                inputs = self.inputs.mapped(partial(_placed, device, dtype if mode.casts else None))
            if states is not None:
                states.add(_state_digest(module))
            for name in self.record:
                _submodule(module, name).register_forward_hook(partial(keep, name))
            own = inputs.mapped(_own_copy)
            with torch.enable_grad() if mode.autograd_in_forward else nullcontext():
                output = (module if device == "cpu" else module.to(device))(*own.positional, **own.keywords)
            keep("output", None, None, output)
        for name, values in kept.items():
            if len(values) != count or len({value.shape for value in values}) > 1:
                raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        return {
            name: torch.stack(values).reshape(count, rows, -1).double().cpu().numpy() for name, values in kept.items()
        }

    def _modules(self, count: int, key: list[int], device: str, autograd: bool) -> Iterator[nn.Module]:
        seed, previous = key_generators(key, device), None
        for _ in range(count):
            with torch.enable_grad() if autograd else nullcontext():
                # A copy each time, since a factory may change a list or a table that it is given.
                module = self.factory(**copy.deepcopy(self.arguments) if self.arguments else {})
            if not isinstance(module, nn.Module):
                raise GmdistError(f"factory: must return a torch.nn.Module, not {type(module).__name__}")
            if torch.initial_seed() != seed:
                raise GmdistError(_SETS_A_SEED)
            if module is previous:
                raise GmdistError(_ALL_THE_SAME)
            previous = module
            yield module


def _placed(device: str, dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _own_copy(tensor: Tensor) -> Tensor:
    """A module may change its input in place."""
    return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()


def _is_constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _state_digest(module: nn.Module) -> bytes:
    tensors = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    return hashlib.sha256(b"".join(each.detach().double().cpu().numpy().tobytes() for each in tensors)).digest()


def _submodule(module: nn.Module, name: str) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise GmdistError("record: a TorchScript module takes no hooks; return the module before it is scripted")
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

    The caller's random state is left as it was.

    Parameters
    ----------
    factory : callable
        It builds a new `torch.nn.Module` each time that it is called, and sets no seed.
    n : int
        The number of modules.
    inputs : array_like, tuple or dict
        A batch, a tuple of positional arguments or a dict of keywords.
    seed : int, default 0
        With the same seed, a larger `n` starts with the same draws.
    record : list of str, optional
        The names of submodules whose outputs are kept too.
    device : str, default "cpu"
        Where the modules run: "cpu", "cuda" or "auto".

    Returns
    -------
    xarray.Dataset
        `output` is over (sample, input), and `unit` too if there are several outputs. Each submodule named in
        `record` adds a variable of that name.

    Examples
    --------
    >>> import gmdist
    >>> from torch import nn
    >>> def factory():
    ...     return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> draws = gmdist.sample_module(factory, 100, inputs=[[1.0, 0.5]], record=["0"])
    >>> draws.output.shape, draws["0"].shape
    ((100, 1), (100, 1, 8))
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

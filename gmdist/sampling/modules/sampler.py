"""Draws of any torch.nn.Module: in batches where that is exact, and otherwise each built afresh by its factory."""

import copy
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gmdist.errors import GmdistError
from gmdist.io.own_code.global_generators import borrowed_generators, key_generators, places_of_other_generators
from gmdist.io.own_code.tape import NotReplayable
from gmdist.runtime.memory import require_memory, reuse_freed_arrays
from gmdist.runtime.tf32 import without_tf32
from gmdist.runtime.threads import one_torch_thread
from gmdist.sampling.modules.inputs import ModuleInputs
from gmdist.sampling.modules.observe import Watch, observe

if TYPE_CHECKING:
    from gmdist.sampling.modules.batches.replay import BatchedReplay

#: Each block's first index, and its values.
Blocks = Iterator[tuple[int, dict[str, np.ndarray]]]
#: In the loop, generators are keyed afresh after this many modules.
BLOCK = 80
#: This many equal draws of equal modules are no accident.
ENOUGH_TO_TELL = 40
TURNED_OFF = "batches are turned off"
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


class Method(NamedTuple):
    """How modules are drawn: in batches if there is a replay, and otherwise by the loop, for this reason."""

    replay: "BatchedReplay | None"
    reason: str

    @property
    def block(self) -> int:
        return self.replay.block if self.replay else BLOCK

    def __str__(self) -> str:
        return "batches" if self.replay else f"loop, since {self.reason}"


@dataclass(frozen=True, eq=False)
class ModuleEnsemble:
    factory: Callable[..., nn.Module]
    inputs: ModuleInputs
    seed: int
    watch: Watch = field(default_factory=Watch)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    #: With a reason, the loop runs even where batches would be exact.
    loop_because: str = ""

    @cached_property
    def method(self) -> Method:
        """It follows from the user's code alone: not from the seed, the device or the number of draws."""
        if self.loop_because:
            return Method(None, self.loop_because)
        if self.watch.ntk:
            return Method(None, "each module's NTK is kept")
        from gmdist.sampling.modules.batches.proof import proven_tape
        from gmdist.sampling.modules.batches.replay import BatchedReplay

        with _alone("cpu"), warnings.catch_warnings():
            try:
                mode = self._in_a_mode(partial(self._run, 1, [0], "cpu"), _Mode())[1]
                warnings.simplefilter("ignore")  # they have been given once
                tape = proven_tape(partial(self._one, mode), self.factory, self.inputs, self.watch)
                return Method(BatchedReplay(tape), "")
            except NotReplayable as reason:
                return Method(None, str(reason))
            except Exception as error:  # if the user's code is at fault, the loop will say so
                return Method(None, f"watching it on the CPU raised {error!r:.100}")

    def draw(self, wanted: range, device: str = "cpu") -> dict[str, np.ndarray]:
        """Arrays over (sample, input[, unit])."""
        result: dict[str, np.ndarray] = {}
        replay = self.method.replay
        blocks = self._batches(replay, wanted, device) if replay else self._loop(wanted, device)
        with _alone(device):
            for start, block in blocks:
                if not result:
                    size = sum(8.0 * len(wanted) * values[0].size for values in block.values())
                    require_memory("n", size, ", ".join(block)[:60], "draw fewer, or run a sweep")
                    result = {name: np.empty((len(wanted), *values.shape[1:])) for name, values in block.items()}
                first = max(start, wanted.start)  # the first block may begin before what is wanted
                for name, values in block.items():
                    kept, row = values[first - start : wanted.stop - start], first - wanted.start
                    result[name][row : row + len(kept)] = kept
        if result["output"].shape[2] == 1:
            result["output"] = result["output"][..., 0]
        return result

    @property
    def _digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.arguments, sort_keys=True, default=repr).encode()).digest()

    def _batches(self, replay: "BatchedReplay", wanted: range, device: str) -> Blocks:
        key = int.from_bytes(hashlib.sha256(self._digest + str(self.seed).encode()).digest()[:8], "little") >> 1
        replay = replay.on(device)
        reuse_freed_arrays()
        for start in range(wanted.start // replay.block * replay.block, wanted.stop, replay.block):
            yield start, {name: each.double().cpu().numpy() for name, each in replay.results(key, start).items()}

    def _loop(self, wanted: range, device: str) -> Blocks:
        mode = _Mode()
        for start in range(wanted.start // BLOCK * BLOCK, wanted.stop, BLOCK):
            key = [int.from_bytes(self._digest, "little"), start // BLOCK, self.seed]
            block, mode = self._in_a_mode(
                partial(self._varied_block, min(BLOCK, wanted.stop - start), key, device), mode
            )
            yield start, block

    @staticmethod
    def _in_a_mode(run: Callable[[_Mode], dict[str, np.ndarray]], mode: _Mode) -> tuple[dict[str, np.ndarray], _Mode]:
        """Its values, and the first mode that worked."""
        while True:
            try:
                return run(mode), mode
            except Exception as error:
                if (another := mode.after(error)) is None:
                    raise
                mode = another

    def _varied_block(self, count: int, key: list[int], device: str, mode: _Mode) -> dict[str, np.ndarray]:
        """Equal outputs alone are no fault: a last layer may start at zero, and a narrow network may be dead."""
        if key[1] == 0:  # the first block
            self._refuse_seeding(key, device, mode)
        values = self._run(count, key, device, mode)
        if count > 1 and all(map(is_constant, values.values())):
            states: set[bytes] = set()
            more = self._run(ENOUGH_TO_TELL, key, device, mode, states)
            if len(states) == 1 and all(map(is_constant, more.values())):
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
        key_generators(key, device)
        return _stacked(self._observed(count, device, mode, states))

    def _one(self, mode: _Mode) -> dict[str, Tensor]:
        return self._observed(1, "cpu", mode)[0]

    def _observed(
        self, count: int, device: str, mode: _Mode, states: set[bytes] | None = None
    ) -> list[dict[str, Tensor]]:
        observed: list[dict[str, Tensor]] = []
        for number, module in enumerate(self._modules(count, mode.autograd_in_factory)):
            if number == 0:
                dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
                inputs = self.inputs.mapped(partial(_placed, device, dtype if mode.casts else None))
            if states is not None:
                states.add(_state_digest(module))
            module, own = module if device == "cpu" else module.to(device), inputs.mapped(_own_copy)
            with torch.enable_grad() if mode.autograd_in_forward else nullcontext():
                observed.append(observe(module, own, self.watch))
        return observed

    def _modules(self, count: int, autograd: bool) -> Iterator[nn.Module]:
        seed, previous = torch.initial_seed(), None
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


@contextmanager
def _alone(device: str) -> Iterator[None]:
    """Without the caller's random state, threads or autograd."""
    precision = nullcontext() if device == "cpu" else without_tf32()
    with borrowed_generators(device), precision, one_torch_thread(), torch.inference_mode(False), torch.no_grad():
        yield


def _stacked(observed: list[dict[str, Tensor]]) -> dict[str, np.ndarray]:
    arrays = {}
    for name in dict.fromkeys(name for each in observed for name in each):
        values = [each[name] for each in observed if name in each]
        if len(values) != len(observed) or len({value.shape for value in values}) > 1:
            raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        arrays[name] = torch.stack(values).double().cpu().numpy()
    return arrays


def _placed(device: str, dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _own_copy(tensor: Tensor) -> Tensor:
    """A module may change its input in place."""
    return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()


def is_constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _state_digest(module: nn.Module) -> bytes:
    tensors = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    return hashlib.sha256(b"".join(each.detach().double().cpu().numpy().tobytes() for each in tensors)).digest()

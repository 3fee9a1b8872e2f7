"""Running a tape again, with new random numbers, for a block of modules."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gmdist.sampling.modules.batches.draws import Draw, Streams, own_draw
from gmdist.sampling.modules.batches.rules import Call, Rule, one_by_one, ways_to_run
from gmdist.sampling.modules.batches.schedule import block_size, freed_after, just_in_time, peak_bytes
from gmdist.sampling.modules.batches.simplify import simplified
from gmdist.sampling.modules.global_generators import key_generators
from gmdist.sampling.modules.tape import Step, Tape, View, fills, mapped, tensors_in


class _Values:
    """The random tensors of a block, each with the modules on a first axis.

    A value that is viewed in several ways lies as it did in the watched module, one module after another. Any other
    stays as its operation left it, which spares a copy.
    """

    def __init__(self, tape: Tape, count: int, viewed_once: set[int], device: str) -> None:
        self.count, self._bytes, self._viewed_once, self._device = count, tape.value_bytes, viewed_once, device
        self._held: dict[int, Tensor] = {}

    def read(self, view: View) -> Tensor:
        held = self._held[view.value]
        if view.value in self._viewed_once:
            return held
        held = held if held.dtype == view.dtype else held.view(view.dtype)
        strides = self._elements(view), *view.strides
        return held.as_strided((self.count, *view.shape), strides, held.storage_offset() + view.offset)

    def make_room(self, view: View) -> Tensor:
        shape = (self.count, *view.shape) if view.value in self._viewed_once else (self.count * self._elements(view),)
        self._held[view.value] = torch.empty(shape, dtype=view.dtype, device=self._device)
        return self.read(view)

    def keep(self, view: View, tensor: Tensor, inputs: list[Tensor]) -> None:
        """`tensor` is copied unless it is memory of its own, laid out as is needed."""
        shape = self.count, *view.shape
        if tensor.shape != shape:
            raise RuntimeError(f"a batched step gave shape {tuple(tensor.shape)}, not {shape}")
        address = tensor.untyped_storage().data_ptr()
        fits = tensor.dtype == view.dtype and fills(shape, tensor.stride(), tensor.numel())
        fits = fits and all(each.untyped_storage().data_ptr() != address for each in inputs)
        if fits and view.value in self._viewed_once:
            self._held[view.value] = tensor
        elif fits and self._lies_as_watched(view, tensor):
            self._held[view.value] = tensor.as_strided((tensor.numel(),), (1,))
        else:
            self.make_room(view).copy_(tensor)

    def keep_draws(self, view: View, draws: Tensor, is_new: bool) -> None:
        draws = draws.to(self._device)
        if is_new and fills(view.shape, view.strides, self._elements(view)):  # then in the order of its memory
            self.keep(view, draws.as_strided((self.count, *view.shape), (draws.shape[1], *view.strides)), [])
        else:
            (self.make_room if is_new else self.read)(view).copy_(draws.view(self.count, *view.shape))

    def free(self, values: list[int]) -> None:
        for value in values:
            del self._held[value]

    def _elements(self, view: View) -> int:
        return self._bytes[view.value] // view.dtype.itemsize

    def _lies_as_watched(self, view: View, tensor: Tensor) -> bool:
        wanted = zip(tensor.shape, tensor.stride(), (self._elements(view), *view.strides), strict=True)
        is_whole = tensor.numel() == self.count * self._elements(view)
        return is_whole and all(size == 1 or found == stride for size, found, stride in wanted)


class Replay:
    """Steps of a tape, in the order given. Subclasses say how each is run."""

    def __init__(self, tape: Tape, steps: list[Step], device: str) -> None:
        self._tape, self._device, self._freed = tape, device, freed_after(steps, tape)
        self._steps = steps if device == "cpu" else [_moved(step, device) for step in steps]
        self._viewed_once: set[int] = set()

    def _results(self, count: int, draws: Any = None) -> dict[str, Tensor]:
        """`draws` gives a step's random numbers, or None if torch's operation is to run."""
        values = _Values(self._tape, count, self._viewed_once, self._device)
        for step, freed in zip(self._steps, self._freed, strict=True):
            if draws and (drawn := draws(step)) is not None:
                values.keep_draws(step.written[0], drawn, step.starts or not step.changed)
            elif step.operation is torch.ops.aten.clone.default and count > 1:  # straight into its place
                source = step.arguments[0]
                values.make_room(step.written[0]).copy_(values.read(source) if isinstance(source, View) else source)
            else:
                if step.starts:
                    values.make_room(step.arguments[0])
                self._run(Call(step, count, {view: values.read(view) for view in step.views}), values)
            values.free(freed)
        return {
            name: values.read(each) if isinstance(each, View) else each.expand(count, *each.shape)
            for name, each in self._tape.results.items()
        }

    def _run(self, call: Call, values: _Values) -> None:
        self._run_by(one_by_one, call, values)

    @staticmethod
    def _run_by(rule: Rule, call: Call, values: _Values) -> None:
        inputs = [*call.tensors.values(), *call.step.constants]
        for view, tensor in zip(call.step.made, tensors_in(rule(call)), strict=True):
            if view is not None:
                values.keep(view, tensor, inputs)
                inputs.append(tensor)


class LiteralReplay(Replay):
    """Every step as it was watched, on torch's generator. From one state, it and the user's code must agree."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape, tape.steps, "cpu")

    def results(self) -> dict[str, Tensor]:
        return {name: each[0] for name, each in self._results(1).items()}


class BatchedReplay(Replay):
    def __init__(self, tape: Tape, device: str = "cpu") -> None:
        tape = simplified(tape)
        steps = just_in_time(tape)
        super().__init__(tape, steps, device)
        views = {view for step in steps for view in (*step.views, *step.written)}
        views |= {each for each in tape.results.values() if isinstance(each, View)}
        self._viewed_once = {value for value, ways in Counter(view.value for view in views).items() if ways == 1}
        self.block = block_size(steps, tape)
        #: Rules copy some of what they read, so there is room for that.
        self.working_bytes = 3 * self.block * peak_bytes(steps, tape)
        self._draws: dict[Step, Draw | None] = {each: own_draw(each) for each in self._steps if each.stream is not None}
        self._ways = {step: ways_to_run(step) for step in self._steps if not self._draws.get(step)}

    def on(self, device: str) -> "BatchedReplay":
        return self if device == self._device else BatchedReplay(self._tape, device)

    def results(self, key: int, first: int) -> dict[str, Tensor]:
        """Of the block of modules that starts at `first`. The caller must have borrowed the global generators."""
        if None in self._draws.values():
            key_generators([key, first], self._device)

        def draws(step: Step) -> Tensor | None:
            if (draw := self._draws.get(step)) is None or step.stream is None:
                return None
            return draw(Streams(key, first, self.block, step.stream, math.prod(step.written[0].shape)))

        return self._results(self.block, draws)

    def _run(self, call: Call, values: _Values) -> None:
        """A way that does not cover a step fails on its shapes and types, and so in every block."""
        ways = self._ways[call.step]
        while len(ways) > 1:
            try:
                return self._run_by(ways[0], call, values)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                if "memory" in str(error) and "format" not in str(error):  # it ran out, which another block may not
                    raise
                del ways[0]
        return self._run_by(ways[0], call, values)


def _moved(step: Step, device: str) -> Step:
    both = step.arguments, step.keywords
    arguments, keywords = mapped(lambda each: each.to(device) if isinstance(each, Tensor) else each, both)
    return replace(step, arguments=arguments, keywords=keywords | ({"device": device} if "device" in keywords else {}))

"""One pass of one module over the inputs, and what is kept of it.

All of this is plain torch, with no value read back into Python, so it also runs under `torch.func.vmap`.
"""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gmdist.errors import GmdistError
from gmdist.sampling.modules.inputs import ModuleInputs
from gmdist.sampling.modules.layer_table import GRADIENT, MOMENTS
from gmdist.sampling.modules.losses import Loss
from gmdist.sampling.modules.ntk.kept import with_ntk
from gmdist.sampling.modules.outputs import OutputChoice, chosen_output, main_tensor, with_replaced
from gmdist.sampling.modules.pooling import pooled_moments, root_mean_square
from gmdist.sampling.modules.record import recorded_submodules


@dataclass(frozen=True, eq=False)
class Watch:
    """What is kept of each module."""

    #: Names of submodules, and patterns.
    record: tuple[str, ...] = ()
    output: OutputChoice = None
    #: A number from the output, in its own shape. With it, each recorded layer's gradient is measured.
    loss: Loss | None = None
    #: A layer with more values than this keeps only their moments, even if it is recorded by name.
    most_values: float = math.inf
    #: An output with more units than this keeps their moments, and only the first few of them.
    most_units: float = math.inf
    first_units: int = 0
    #: Whether to keep `ntk`, over (input, input2). That takes plain autograd, so it does not run under `vmap`.
    ntk: bool = False


def observe(
    module: nn.Module, inputs: ModuleInputs, watch: Watch, state: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The observables of one module. `output` and each submodule that is recorded by name are over (input, unit).

    Any other recorded layer has `name + MOMENTS` instead; and under a loss, all have `name + GRADIENT`.
    `state`, if given, stands in for the module's parameters and buffers, and may be batched by `vmap`.
    The module may change `inputs` in place, and is left without hooks.
    """
    if watch.ntk:
        return with_ntk(module, inputs, watch.output, partial(observe, module, inputs, replace(watch, ntk=False)))
    if watch.loss is None:
        return _Pass(watch, inputs, None).run(module, state)
    if state is None:  # plain autograd takes more code than torch.func does
        with torch.enable_grad():
            return _Pass(watch, inputs, torch.zeros((), requires_grad=True)).run(module, None)

    def under_autograd(zero: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        # torch.func lets a module change only tensors that are made in here; batch norm changes its buffers.
        buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
        own = {name: each.clone() if name in buffers else each for name, each in state.items()}
        return zero, _Pass(watch, inputs.mapped(Tensor.clone), zero).run(module, own)

    observed: dict[str, Tensor] = torch.func.grad(under_autograd, has_aux=True)(torch.zeros(()))[1]
    return observed


class _Pass:
    """`zero` is a scalar that autograd follows. Added to a layer, it has that layer's gradient and changes nothing."""

    def __init__(self, watch: Watch, inputs: ModuleInputs, zero: Tensor | None) -> None:
        self._watch, self._inputs, self._zero, self._rows = watch, inputs, zero, inputs.rows
        self._kept: dict[str, Tensor] = {}
        self._taps: dict[str, Tensor] = {}
        self._calls: Counter[str] = Counter()

    def run(self, module: nn.Module, state: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        positional, keywords = self._inputs.positional, self._inputs.keywords
        submodules = recorded_submodules(module, self._watch.record)
        with ExitStack() as hooks:
            for name, submodule in submodules.items():
                hooks.enter_context(submodule.register_forward_hook(partial(self._after_submodule, name)))
            if state is None:
                returned = module(*positional, **keywords)
            else:
                returned = torch.func.functional_call(module, dict(state), positional, keywords)
        for name in submodules:
            if name in self._watch.record and self._calls[name] != 1:
                raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        output = chosen_output(returned, self._watch.output)
        observed = self._of_output(self._by_input("output", output)) | self._kept
        if self._watch.loss is not None:
            observed |= self._gradients(self._watch.loss(self._tapped("output", output)))
        return observed

    def _of_output(self, output: Tensor) -> dict[str, Tensor]:
        if output.shape[1] <= self._watch.most_units:
            return {"output": output}
        return {"output": output[:, : self._watch.first_units].clone(), "output" + MOMENTS: pooled_moments(output)}

    def _after_submodule(self, name: str, _: nn.Module, __: Any, returned: Any) -> Any:
        value = main_tensor(returned)
        if name in self._watch.record:
            self._calls[name] += 1
            rows = self._by_input(name, value)
            if rows.numel() <= self._watch.most_values:
                self._kept[name] = rows.clone()  # an in-place activation may follow
            else:
                self._kept[name + MOMENTS] = pooled_moments(rows)
        elif isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            name = "(output)" if name == "output" else name  # the module's own output has that name
            self._calls[name] += 1
            name = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
            self._kept[name + MOMENTS] = pooled_moments(value.detach())
        else:
            return None
        return None if self._zero is None else with_replaced(returned, value, self._tapped(name, value))

    def _tapped(self, name: str, value: Tensor) -> Tensor:
        if self._zero is None or not value.is_floating_point():
            return value
        self._taps[name] = self._zero.to(value).expand(value.shape)
        return value + self._taps[name]

    def _by_input(self, name: str, value: Any) -> Tensor:
        rows = self._rows
        if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise GmdistError(f"{name}: must be a tensor with one row for each of the {rows} inputs; got {found}")
        value = value.detach() if value.requires_grad else value
        return value if value.ndim == 2 else value.reshape(rows, -1)

    def _gradients(self, loss: Any) -> dict[str, Tensor]:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise GmdistError(f"loss: must give a tensor of one number; got {found}")
        taps = list(self._taps.values())
        if "output" not in self._taps or not loss.requires_grad:
            raise GmdistError("loss: must depend on the output in a way that autograd can follow")
        gradients = torch.autograd.grad(loss.sum(), taps, allow_unused=True)
        return {
            name + GRADIENT: root_mean_square((tap if gradient is None else gradient).detach())
            for (name, tap), gradient in zip(self._taps.items(), gradients, strict=True)
        }

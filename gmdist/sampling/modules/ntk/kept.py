"""`keep=["ntk"]` for a factory: each module's own NTK, beside what else is observed of it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from gmdist.sampling.modules.inputs import ModuleInputs
from gmdist.sampling.modules.ntk.api import ntk_of
from gmdist.sampling.modules.ntk.batch import same_random_numbers_after
from gmdist.sampling.modules.outputs import OutputChoice, chosen_output


def with_ntk(
    module: nn.Module, inputs: ModuleInputs, output: OutputChoice, observe: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """The NTK comes first and uses up no random numbers, so that `observe` then draws the same dropout masks."""

    def kernel() -> dict[str, Tensor]:
        with same_random_numbers_after(inputs.tensors[0].device):
            return {"ntk": torch.from_numpy(ntk_of(module, [inputs], partial(chosen_output, choice=output)))}

    if any(map(nn.parameter.is_lazy, module.parameters())):  # they have no values until a pass has run
        return observe() | kernel()
    found = kernel()
    return observe() | found

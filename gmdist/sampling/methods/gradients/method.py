"""What a backward pass can follow, and what it adds to the cost. No torch here."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gmdist.errors import GmdistError
from gmdist.network import Affine
from gmdist.runtime.memory import reuse_freed_arrays
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.methods import work
from gmdist.sampling.methods.base import Blocks, Workload
from gmdist.sampling.methods.chain.method import ChainMethod
from gmdist.sampling.methods.general.method import GeneralMethod

if TYPE_CHECKING:
    import numpy as np

    from gmdist.sampling.trace import Trace

#: Every layer is held until the backward pass. This is the most values of one network, and of a block of more than 16.
MAX_VALUES_TAPED = 2**24
#: The work of a backward pass for one output, over that of the forward pass.
_BACKWARD_WORK = 2
#: How many times more work a chain's block may have than without gradients.
_CHAIN_WORK = 5


class GradientMethod(GeneralMethod):
    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__(ensemble)
        _check_infinite_layers(ensemble)
        architecture = ensemble.architecture
        # The maps inside a block count too, and the windows that a convolution reads.
        finite = [each for each in architecture.affines if math.inf not in (each.fan_in, each.width)]
        sizes = [self._inputs * (each.fan_in + each.width) * each.uses for each in finite]
        self._taped = max(sum(sizes), super().workload().values)
        if self._taped > MAX_VALUES_TAPED:
            raise GmdistError(
                f"keep: gradients need every layer at once, which is {self._taped:,.0f} values for each network, past "
                f"the limit of {MAX_VALUES_TAPED:,}; narrow the network, or use fewer inputs"
            )
        self._as_a_chain = ChainMethod(ensemble) if ensemble.is_a_finite_chain else None
        passes = math.ceil(architecture.outputs / (MAX_VALUES_TAPED // self._taped))
        #: How many outputs one backward pass starts from.
        self.outputs_at_once = math.ceil(architecture.outputs / passes)

    def workload(self) -> Workload:
        """The CPU draws it, whichever device is named."""
        load, architecture = super().workload(), self.ensemble.architecture
        total = load.work * (1 + _BACKWARD_WORK * architecture.outputs)
        if "ntk" in self.ensemble.keep:
            total += sum(map(self._ntk_work, architecture.affines))
        return load._replace(work=total, values_held=self._taped * self.outputs_at_once, host_only=True)

    def _ntk_work(self, affine: Affine) -> float:
        if math.inf in (affine.fan_in, affine.width):
            return 0
        return work.PER_PRODUCT * min(work.ntk_products(affine, self._inputs, self.ensemble.architecture.outputs))

    def blocks(self, device: str) -> Blocks:
        """Those of the forward pass alone, so that it draws the same, unless they would hold too much.

        A chain's draws are others anyway. It gets more work a block, since autograd adds to torch's own for each call.
        """
        forward = GeneralMethod(self.ensemble).cpu_block_size(_CHAIN_WORK if self._as_a_chain else 1)
        fitting = MAX_VALUES_TAPED / (self._taped * self.outputs_at_once)
        size = work.block_size_within(min(forward, fitting, work.most_networks_with_kernels(self.ensemble)))
        return Blocks(size, size)

    def forward_on(self, device: str) -> Callable[[range], Trace]:
        from gmdist.sampling.methods.gradients.backward import forward_and_backward

        reuse_freed_arrays()
        return partial(forward_and_backward, self.ensemble, self.outputs_at_once)

    def finish(self, draws: dict[str, np.ndarray]) -> None:
        if self._as_a_chain:
            self._as_a_chain.finish(draws)
        else:
            super().finish(draws)


def _check_infinite_layers(ensemble: Ensemble) -> None:
    """An infinite layer is drawn as a Gaussian process at a few points, which says nothing of its slope there."""
    follows_a_finite_layer = False
    for step in ensemble.architecture.steps:
        is_infinite = any(each.width == math.inf for each in step.affines)
        if is_infinite and "jacobian_norm" in ensemble.keep:
            raise GmdistError(
                f"keep: jacobian_norm needs the gradient through layers[{step.place}], which is infinite; "
                "give it a width"
            )
        if is_infinite and ensemble.inputs.rows is None:
            raise GmdistError(f"keep: ntk needs fixed inputs, since layers[{step.place}] is infinite; give their rows")
        if is_infinite and follows_a_finite_layer:
            raise GmdistError(
                f"keep: ntk needs the gradient through layers[{step.place}], which is infinite; give it a width, "
                "as only the first layers may be infinite"
            )
        follows_a_finite_layer |= bool(step.affines) and not is_infinite

"""A network's own kernel after a step: the finite counterpart of what `nngp_kernel` gives there.

After a dense or conv layer, and any pools that end the network, it is the covariance of a unit given what entered
that layer. Any other step is no sum over fresh weights, so its kernel is the mean of h hᵀ over its own units. Both are
averaged over positions.
"""

import torch
from torch import Tensor

from gmdist.network.layers.conv import Conv
from gmdist.network.layers.sequence import Step
from gmdist.network.run import Run, windows
from gmdist.sampling.backends.base import Backend
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.methods.general.layout import as_units, is_shared

_AFFINE = ("dense", "conv")
#: They are linear and treat all channels alike, so they may come before an affine map as well as after it.
_POOLS = ("avg_pool", "global_avg_pool", "flatten")


class StepKernels:
    """Reads one block as it enters and leaves each step."""

    def __init__(self, ensemble: Ensemble, backend: Backend) -> None:
        self._steps, self._wanted, self._backend = ensemble.architecture.steps, ensemble.kernel_steps, backend
        self._last = self._before_pools = len(self._steps) - 1
        while self._steps[self._before_pools].layer.kind in _POOLS:
            self._before_pools -= 1
        #: For each of the ensemble's `kernel_steps`, over (input, input2, network).
        self.found: dict[int, Tensor] = {}

    def enter(self, index: int, h: Tensor) -> None:
        if not self._wanted or (step := self._steps[index]).layer.kind not in _AFFINE:
            return
        if index in self._wanted:
            self.found[index] = self._covariance(step, h, [])
        if index == self._before_pools < self._last:
            self.found[self._last] = self._covariance(step, h, self._steps[index + 1 :])

    def leave(self, index: int, h: Tensor) -> None:
        if index in self._wanted and index not in self.found:
            self.found[index] = self._backend.gram(as_units(h)) / self._steps[index].output_shape.size

    def _covariance(self, step: Step, h: Tensor, pools: list[Step]) -> Tensor:
        (affine,), networks, places = step.affines, h.shape[1], step.output_shape.places
        if is_shared(h):
            h = h[:, :1]
        pools = pools[: next((i for i, each in enumerate(pools) if each.layer.kind == "flatten"), None)]
        if pools:
            h = windows(h, step.layer.window(step.shape)) if isinstance(step.layer, Conv) else h
            for pool in pools:
                h = pool.layer.forward(h, pool.shape, Run())
            places = pools[-1].output_shape.places
        elif isinstance(step.layer, Conv):
            h = h * _times_read(step.layer, step).sqrt().to(h.device)
        gram = self._backend.gram(as_units(h))
        return (gram * (affine.weight_variance / places) + affine.bias_variance).expand(-1, -1, networks)


def _times_read(layer: Conv, step: Step) -> Tensor:
    """In how many windows each position of a convolution's input lies."""
    positions, count = step.shape.positions, step.shape.places
    numbers = torch.arange(1, count + 1).view(1, 1, 1, *positions)  # from 1, since the padding is 0
    seen = windows(numbers, layer.window(step.shape))
    return seen.ravel().bincount(minlength=count + 1)[1:].view(positions).double()

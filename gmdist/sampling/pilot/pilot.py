"""Some networks at one input, split as they go, with the far tail beside them."""

import math

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Shape
from gmdist.network.layers.sequence import Step
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.pilot.far_tail import law_after, log_quantile, with_tail_of
from gmdist.sampling.pilot.splitting import DEEPEST, evenly_chosen, split
from gmdist.sampling.pilot.stepper import LEAST_NETWORKS, LOG_RANGE, LONG_STEP, Stepper, log_sizes, units_in
from gmdist.theory.atoms import LOG_ZERO, Atoms

_FEWEST, _MOST = 64, 1024
#: The networks cost at most this share of the sample, or this much work, which is in nanoseconds.
_SHARE_OF_THE_SAMPLE, _FREE_WORK = 1 / 32, 2e7
#: Of the states that are held between steps. A very wide layer gets fewer networks.
_MOST_VALUES = 2**23
#: The law of a unit is read from about this many values.
_UNITS_READ = 2**14
_BINS = 48


class Pilot:
    """Call `advance` with each step in turn, and read the laws between the calls. The ensemble has one input."""

    @torch.inference_mode()
    def __init__(self, ensemble: Ensemble, n: int) -> None:
        self._stepper, self._rng = Stepper(ensemble), np.random.default_rng(0)
        affordable = max(n * _SHARE_OF_THE_SAMPLE, _FREE_WORK / self._stepper.workload.work)
        self._most = min(max(affordable, _FEWEST), _MOST)
        self._shape = ensemble.architecture.input_shape
        self._h = self._stepper.fresh_inputs(self._count_for(self._shape))
        logs = log_sizes(self._h, self._shape)[0]
        #: The law of the size by splitting, with one point for each network; and that by the Markov chain.
        self._near = self._far = Atoms(logs, np.full(len(logs), 1 / len(logs)))
        self._has_lived = not self._is_silent

    @torch.inference_mode()
    def advance(self, step: Step) -> None:
        self._far = self._far_after(step, self._far, self._typical())
        h, masses = self._h, self._near.masses
        if step.affines or len(masses) > self._count_for(step.output_shape):  # only chance can part two copies
            count = min(self._count_for(step.shape), self._count_for(step.output_shape))
            if (chosen := split(self._near, count, self._rng)) is not None:
                h, masses = h[:, torch.from_numpy(chosen[0])], chosen[1]
        h = self._stepper.advance(step, h.to(self._stepper.dtype_for(step, self._near.logs)))
        self._h, self._shape, self._near = h, step.output_shape, Atoms(log_sizes(h, step.output_shape)[0], masses)
        self._has_lived |= not self._is_silent

    @property
    def is_blind(self) -> bool:
        """Whether the laws tell nothing: some networks have overflowed, or all have died and a rare one may not."""
        return bool(self._near.logs.max() == LOG_RANGE) or (self._has_lived and self._is_silent)

    @property
    def _is_silent(self) -> bool:
        return bool((self._near.logs == LOG_ZERO).all())

    def norms(self) -> Atoms:
        """The law of Σh². The far tail takes over where the networks end."""
        near = self._near
        if not self._is_silent:
            near = with_tail_of(near, self._far, max(near.masses[near.logs.argmax()], DEEPEST))
        return Atoms(near.logs + math.log(units_in(self._shape)), near.masses)

    def concentration(self) -> float:
        """The typical Σh⁴ / (Σh²)²."""
        if self._shape.channels == math.inf:
            return 0.0
        shares = _shares(self._typical()[0])
        return float(shares.square().sum() / len(shares))

    def unit_squares(self) -> Atoms:
        """The law of the square of one unit, in any units: the norm, times an independent share of it."""
        stride = max(self._h.numel() // _UNITS_READ, 1)
        shares = _shares(self._h[0, :: min(stride, self._h.shape[1] // LEAST_NETWORKS)])
        # Positions may differ in scale for certain, as at a padded edge. That is no tail.
        values = (shares / shares.mean((0, 1))).nan_to_num().ravel().numpy()[: 16 * _UNITS_READ]
        unit = Atoms.of(values, np.full(len(values), 1 / len(values))).compressed(_BINS // 2)
        return self.norms().compressed(_BINS).times(unit).compressed(2 * _BINS)

    def _count_for(self, shape: Shape) -> int:
        return LEAST_NETWORKS * max(int(min(self._most, _MOST_VALUES / units_in(shape)) // LEAST_NETWORKS), 1)

    def _typical(self) -> Tensor:
        """A few networks, chosen by their mass; live ones, if there are any."""
        logs, masses = self._near
        count = LEAST_NETWORKS * (2 if len(logs) == _MOST else 1)
        chosen = evenly_chosen(masses if self._is_silent else masses * (logs > LOG_ZERO), count, 0.5)
        return self._h[:, torch.from_numpy(chosen)].double()

    def _far_after(self, step: Step, law: Atoms, typical: Tensor) -> Atoms:
        """Nothing is split inside a step. So the tails that build up along a long branch are added to the step's."""
        after = law_after(self._stepper, step, law, typical)
        for path, start in self._stepper.paths_in(step, typical) if step.layer.count > LONG_STEP else ():
            inner, h = law, start
            for each in path:
                inner, h = self._far_after(each, inner, h), self._stepper.advance(each, h)
            # A branch that is typically larger than the step's output must have been scaled down.
            excess = max(log_quantile(inner, 0.5) - log_quantile(after, 0.5), 0)
            after = with_tail_of(after, Atoms(inner.logs - excess, inner.masses), 1 / _FEWEST)
        return after


def _shares(h: Tensor) -> Tensor:
    """Over (network, channel, *positions): each value's share of its network's Σh²."""
    squares = h.double().square()
    return (squares / squares.sum(tuple(range(1, h.ndim)), keepdim=True)).nan_to_num()

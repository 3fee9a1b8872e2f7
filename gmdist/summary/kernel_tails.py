"""The tails of the diagonals of kept kernels. Each is used as the others in `tails.py` are."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from gmdist.summary.declaration import PER_INPUT
from gmdist.summary.logarithms import Logarithm
from gmdist.summary.tails import Tail, kurtosis_from_variances

if TYPE_CHECKING:
    from gmdist.summary.site import Site
    from gmdist.theory.tails import Trust

_LOG_NTK = Logarithm(PER_INPUT, "ntk")
#: What the NTK's verdict needs.
NTK_LOGS = _LOG_NTK.sums


def _index_of_a_kernel(at: Site, step: int) -> float:
    """A dense layer's kernel averages over its own weights, so only the tail of what enters it counts."""
    architecture = at.subject.architecture
    if architecture.steps[step].layer.kind != "dense":
        return architecture.tail_indices[step]
    return architecture.tail_indices[step - 1] if step else math.inf


def _index_of_the_ntk(at: Site) -> float:
    """A gradient has every later weight as a factor, even through a bounded activation."""
    architecture = at.subject.architecture
    of_weights = (each.laws.weight_law.tail_index for each in architecture.affines[1:])
    return min([_index_of_a_kernel(at, len(architecture.steps) - 1), *of_weights])


class _NtkTail(Tail):
    """Theory follows only the forward pass, and knows nothing of a module. The backward pass is judged apart."""

    def mean_is_seen(self, at: Site) -> bool:
        return _trust_in_the_backward_pass(at).mean and super().mean_is_seen(at)

    def spread_is_seen(self, at: Site) -> bool:
        return _trust_in_the_backward_pass(at).spread and super().spread_is_seen(at)


def _trust_in_the_backward_pass(at: Site) -> Trust:
    """It multiplies one random gain for each layer.

    That makes it about log-normal, and a sample sees the variance of a logarithm even where it misses the tail.
    """
    logs = _LOG_NTK.moments(at)
    spread = math.sqrt(logs.variance().value) if logs is not None and logs.size > 1 else 0.0
    return _of_a_log_normal(round(min(spread, 20), 2), at.count)


@lru_cache(maxsize=1024)
def _of_a_log_normal(spread: float, n: int) -> Trust:
    from gmdist.network.laws import law
    from gmdist.network.quadrature import law_rule
    from gmdist.theory.atoms import Atoms
    from gmdist.theory.tails import of_a_variance

    nodes, masses = law_rule(law("normal"))
    return of_a_variance(Atoms(spread * nodes, masses), n)


KERNEL = Tail(
    lambda at: _index_of_a_kernel(at, len(at.subject.architecture.steps) - 1),
    lambda found, at: found.readout,
    partial(kurtosis_from_variances, "kernel"),
)
LAYER_KERNEL = Tail(
    lambda at: _index_of_a_kernel(at, at.subject.architecture.hidden[at.index[1]]),
    lambda found, at: found.layer_kernels[at.index[1]],
    partial(kurtosis_from_variances, "layer_kernel"),
)
NTK = _NtkTail(_index_of_the_ntk, lambda found, at: found.readout, partial(kurtosis_from_variances, "ntk"))

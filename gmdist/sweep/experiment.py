"""What the plan, the store and the stages need of any kind of sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    import xarray as xr

    from gmdist.network import Activation
    from gmdist.stats.reduction import Statistic
    from gmdist.summary.result import CellResult
    from gmdist.sweep.grid import Axes, Point


class ArraySpec(NamedTuple):
    """What is stored of each sample."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    long_name: str


@dataclass(frozen=True)
class Needs:
    arrays: dict[str, ArraySpec]
    seconds_per_sample: float
    #: Samples are drawn this many at a time.
    block: int
    #: A few values that each piece of the user's own code gives, by which a store notices that it was edited.
    witnesses: dict[str, list[float]] = field(default_factory=dict)


def witnesses_of(activation: Activation) -> dict[str, list[float]]:
    return {f"activation: {activation.name}": list(activation.witness)} if activation.witness else {}


class Cell(Protocol):
    """One point of the grid."""

    @property
    def needs(self) -> Needs: ...

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        """Arrays over (sample, ...), each row of which depends on its index alone."""

    def first_pass(self) -> Statistic[Any, Any]: ...

    def second_pass(self, first: Any) -> Statistic[Any, CellResult]: ...


class Experiment(Protocol):
    axes: Axes
    #: Everything but the grid that fixes the draws, as plain JSON. A store is tied to it.
    identity: dict[str, Any]
    #: Names that an axis cannot take, and the estimates whose precision can be asked for.
    reserved: frozenset[str]

    @property
    def estimates(self) -> tuple[str, ...]: ...

    def cell(self, point: Point) -> Cell: ...

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset: ...

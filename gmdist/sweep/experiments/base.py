"""What the plan, the store and the stages need of any kind of sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gmdist.sweep.store.arrays import ArraySpec

if TYPE_CHECKING:
    import xarray as xr

    from gmdist.summary.result import CellResult
    from gmdist.summary.sections import Pass
    from gmdist.sweep.spec.grid import Axes, Point
    from gmdist.sweep.store.layout import Layout


@dataclass(frozen=True)
class Needs:
    arrays: dict[str, ArraySpec]
    seconds_per_sample: float
    #: Samples are drawn this many at a time.
    block: int
    #: Roughly, what drawing a block takes beside its results, and what the cell's statistics take.
    working_bytes: float
    result_bytes: float
    #: A few values that each piece of the user's own code gives; see `gmdist.io.own_code.witnesses`.
    witnesses: dict[str, list[float]] = field(default_factory=dict)
    #: A cautious estimate. Without one, the cell goes to a GPU only if the user insists.
    gpu_seconds_per_sample: float | None = None
    #: Whether the CPU does all the work, whichever device is named.
    host_only: bool = False
    #: A GPU draws this many at a time. It is 1 where it draws any range exactly.
    gpu_block: int = 1

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.arrays.items()}


class Cell(Protocol):
    """One point of the grid."""

    @property
    def needs(self) -> Needs: ...

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        """Arrays over (sample, ...), each row of which depends on its index alone."""

    def first_pass(self) -> Pass[Any]: ...

    def second_pass(self, first: Any) -> Pass[CellResult]: ...


class Experiment(Protocol):
    axes: Axes
    #: What fixes the draws of every cell alike, as plain JSON. A store is tied to it.
    identity: dict[str, Any]
    #: The same with the settings that change only statistics, for the store's attributes.
    description: dict[str, Any]
    #: The [network] table, with the axes that are fields. Empty for a model.
    network_table: dict[str, Any]
    #: Names that an axis cannot take, and the estimates whose precision can be asked for.
    reserved: frozenset[str]

    @property
    def estimates(self) -> tuple[str, ...]: ...

    def continuing(self, old: Layout) -> Experiment:
        """Itself, or a copy that keeps only what a store that an earlier release began has room for."""

    def cell(self, point: Point) -> Cell: ...

    def cell_identity(self, point: Point, network_table: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What else fixes a cell's draws, with every default resolved. Another table may stand in for its own."""

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset: ...

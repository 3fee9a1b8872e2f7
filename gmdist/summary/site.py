"""A site is where a statistic has one value: an input, an output unit at an input, or a hidden layer at an input."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gmdist.stats.moments import Extent, Moments
from gmdist.summary.declaration import PER_INPUT, PER_LAYER, Sums
from gmdist.summary.extents import dims_at_a_site
from gmdist.summary.subject import Subject

Total = TypeVar("Total")


class Totals(NamedTuple):
    """What has been added up at one site."""

    #: The power sums of each of its own observables that is finite.
    powers: dict[str, np.ndarray]
    #: In the order of `Site.sums`.
    declared: list[Any]


@dataclass(eq=False)
class Site:
    """A unit's or a layer's site also answers for the observables and sums of its input."""

    subject: Subject
    #: PER_INPUT, PER_UNIT or PER_LAYER, and its position along each of those.
    dims: tuple[str, ...]
    index: tuple[int, ...]
    #: For each observable at its input, the extents of all units or layers.
    extents: dict[str, list[Extent]]
    #: What is added up here.
    sums: list[Sums[Any]]
    parent: Site | None = None
    #: At an input, the first output unit's site.
    first_unit: Site | None = None
    totals: Totals = field(init=False)
    #: For `once`.
    remembered: dict[object, Any] = field(default_factory=dict)

    @property
    def input(self) -> Site:
        return self.parent or self

    @property
    def count(self) -> int:
        """The number of draws."""
        return self.subject.count

    @property
    def own_observables(self) -> list[str]:
        return [name for name in self.extents if dims_at_a_site(name) == self.dims]

    def extent(self, observable: str) -> Extent:
        """Its mean, standard deviation and range over all the draws."""
        return self.extents[observable][self.column(observable)]

    def column(self, observable: str) -> int:
        """Which of the observable's units or layers this site means."""
        dims = dims_at_a_site(observable)
        assert dims in (PER_INPUT, self.dims), f"{observable} is over {dims}, so it has no one value at {self.dims}"
        return 0 if dims == PER_INPUT else self.index[1]

    def has_finite(self, observable: str) -> bool:
        """Whether it is kept, and finite in every draw: here, or else in all its units or layers."""
        if observable not in self.extents:
            return False
        if dims_at_a_site(observable) == self.dims:
            return self.extent(observable).finite
        return all(each.finite for each in self.extents[observable])

    def total(self, sums: Sums[Total]) -> Total | None:
        """Over all the draws. The statistic that asks must list these sums."""
        site = self if sums.dims == self.dims else self.input
        total: Total | None = site.totals.declared[site.sums.index(sums)]
        return total

    def moments(self, observable: str) -> Moments:
        """Over the jackknife's replicates. The observable must be finite."""
        site = self if dims_at_a_site(observable) == self.dims else self.input
        if observable not in site.remembered:
            site.remembered[observable] = Moments(site.totals.powers[observable], site.extent(observable))
        moments: Moments = site.remembered[observable]
        return moments

    def exact(self, name: str) -> float | None:
        """One of `theory.moments.exact_moments`, if the network has them."""
        values = self.subject.exact_moments.get(name)
        return None if values is None else values[self.index if self.dims == PER_LAYER else self.index[0]]


class Part(NamedTuple):
    """Some consecutive draws at one site, to be added up."""

    at: Site
    #: The site's own observables and its input's, over samples. An input's site has others over (sample, column).
    values: dict[str, np.ndarray]
    #: The index of the first draw.
    start: int
    #: The jackknife's fold of each draw.
    folds: np.ndarray

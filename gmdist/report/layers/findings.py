"""The rules by which a layer is said to be dead, to grow along depth, or to explode or vanish with the width."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from gmdist.report.layers.names import families, listed
from gmdist.stats.companions import RELIABLE, RESOLVED_AT, SE

#: ReLU leaves half of its units at zero on one input, so only a much larger share is a fault.
MOSTLY_DEAD = 0.9
#: A layer this much smaller than the one before it has died, although a smooth activation never reaches zero.
_FADED = 1e-5
_LEAST_DEPTH = 4
#: The factors along depth, from the first layer of a family to its last, that are worth a word, and a strong word.
_NOTABLE, _DRASTIC = 2.0, 10.0
#: The slopes that count as steady. A unit's gradient falls as width^-1/2 behind a standard readout, and as width^-1
#: under the maximal update parametrisation (arXiv:2011.14522).
STEADY_SLOPES = {"layer_rms": (-0.15, 0.15), "layer_gradient_rms": (-1.15, 0.15)}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with some of a module's layers, or may be. `str` gives it in words.

    Attributes
    ----------
    kind : str
        "dead", "not finite", "no gradient", "stands out", "grows", "shrinks", "explodes", "vanishes" or "unclear".
    layers : tuple of str
        In the order in which they finish.
    statistic : str
        The variable that shows it, such as "layer_rms".
    along : str
        "layer" for a trend along depth, the name of an axis for a trend along that, and otherwise empty.
    text, where : str
        The sentence, and the cells of the grid that it is about.

    Examples
    --------
    >>> import gmdist
    >>> from torch import nn
    >>> def factory():
    ...     return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(8)))
    >>> stats = gmdist.summarize(gmdist.sample_module(factory, 50, inputs=[[1.0] * 8], record=["*"]))
    >>> [(each.kind, each.along) for each in gmdist.layer_verdicts(stats).findings]
    [('vanishes', 'layer')]
    """

    kind: str
    layers: tuple[str, ...]
    statistic: str
    along: str
    text: str
    where: str = ""

    def __str__(self) -> str:
        if not self.where:
            return self.text
        return f"At {self.where}: " + re.sub("^(The|No) ", lambda word: word[0].lower(), self.text)


def in_one_cell(cell: xr.Dataset) -> Iterator[Finding]:
    """What needs no axis. `cell` is over `layer` alone."""
    cell = cell.isel(layer=cell["layer_dead_share"].notnull().values)
    names, rms, dead = (cell[name].values for name in ("layer", "layer_rms", "layer_dead_share"))

    def found(kind: str, where: np.ndarray, statistic: str, words: str) -> Iterator[Finding]:
        if layers := tuple(names[where].tolist()):
            text = words.format(names=listed(layers), be="is" if len(layers) == 1 else "are")
            yield Finding(kind, layers, statistic, "", text)

    yield from found("not finite", np.isnan(rms), "layer_rms", "{names} {be} infinite or NaN in some networks.")
    words = "{names} {be} dead: every unit is zero at every input, in every network."
    yield from found("dead", dead == 1, "layer_dead_share", words)
    if (mostly := (dead < 1) & (dead - cell["layer_dead_share" + SE].values >= MOSTLY_DEAD)).any():
        share = math.floor(1000 * dead[mostly].min()) / 10
        words = f"{{names}} {{be}} nearly dead: at least {share:g}% of the units are zero at every input."
        yield from found("dead", mostly, "layer_dead_share", words)
    is_alive = (rms > 0) & ~mostly
    if (faded := _have_faded(rms, is_alive)).any():
        words = f"{{names}} {{be}} all but dead: the RMS falls in one step to {rms[faded].max():.1g} or less."
        yield from found("dead", faded, "layer_rms", words)
    yield from _along_depth(cell, "layer_rms", is_alive & ~faded)
    if "layer_gradient_rms" in cell:
        name, gradient = "layer_gradient_rms", cell["layer_gradient_rms"].values
        yield from found("no gradient", gradient == 0, name, "No gradient reaches {names}.")
        if not np.isnan(rms).any():
            yield from found("not finite", np.isnan(gradient), name, "The gradient at {names} is infinite or NaN.")
        yield from _along_depth(cell, name, np.isfinite(gradient) & (gradient > 0) & is_alive & ~faded)


def _have_faded(rms: np.ndarray, is_alive: np.ndarray) -> np.ndarray:
    """Each layer is held against the last healthy one, if that is of a usual size: after a huge one, all are small."""
    faded, before = np.zeros(len(rms), bool), None
    for place in np.flatnonzero(is_alive):
        faded[place] = before is not None and rms[place] < _FADED * min(before, 1)
        before = before if faded[place] else rms[place]
    return faded


def _along_depth(cell: xr.Dataset, statistic: str, counts: np.ndarray) -> Iterator[Finding]:
    names, sizes, errors, rms = (cell[name].values for name in ("layer", statistic, statistic + SE, "layer_rms"))
    is_gradient, is_hidden = statistic == "layer_gradient_rms", counts & (names != "output")
    # The last of a Sequential is the output again, and a readout may well change the scale.
    is_readout = np.isclose(rms, rms[-1], rtol=1e-5, atol=0) & (np.arange(len(names)) == len(names) - 2)
    found = {pattern: [each for each in own if is_hidden[each]] for pattern, own in families(names.tolist()).items()}
    if are_unlike := all(len(places) < _LEAST_DEPTH for places in found.values()):
        found[""] = np.flatnonzero(is_hidden).tolist()
    for pattern, places in found.items():
        places = [each for each in places if not (is_readout[each] and pattern in ("", "*"))]
        places = places[:: -1 if is_gradient else 1]  # the way that the signal goes
        if len(places) < 2:
            continue
        chain = _Chain(statistic, pattern, names[places].tolist(), sizes[places], errors[places])
        # Pooling or a change of width rightly rescales each unit's gradient, and unlike layers differ in any case.
        few_steps_count = not is_gradient and not (are_unlike and not pattern)
        if finding := _trend(chain, few_steps_count) or (few_steps_count and _outlier(chain)):
            yield finding


class _Chain(NamedTuple):
    """Layers that the signal passes in turn, and their sizes."""

    statistic: str
    pattern: str
    names: list[str]
    sizes: np.ndarray
    errors: np.ndarray

    def differ(self, one: int, other: int) -> bool:
        """The sum of the two errors bounds that of their ratio, however the layers depend on each other."""
        noise = sum(self.errors[each] / self.sizes[each] for each in (one, other))
        return bool(abs(math.log(self.sizes[one]) - math.log(self.sizes[other])) > RESOLVED_AT * noise)


def _trend(chain: _Chain, few_steps_count: bool) -> Finding | None:
    statistic, pattern, names, sizes, _ = chain
    is_gradient, steps = statistic == "layer_gradient_rms", np.diff(np.log(sizes))
    rises, total = steps.sum() > 0, abs(steps.sum())
    steps = steps if rises else -steps
    if few_steps_count:
        is_notable = total >= math.log(_NOTABLE if len(names) >= _LEAST_DEPTH else _DRASTIC)
    else:
        is_notable = total >= math.log(_DRASTIC) and np.sort(steps)[:-2].sum() >= math.log(_NOTABLE)
    if not is_notable or not chain.differ(0, -1):
        return None
    mild, drastic = ("grows", "explodes") if rises else ("shrinks", "vanishes")
    kind, subject = drastic if total >= math.log(_DRASTIC) else mild, pattern if pattern.strip("*") else "the layers"
    text = f"The {'gradient' if is_gradient else 'RMS'} of {subject} {kind} {'backwards ' * is_gradient}along depth, "
    text += f"from {sizes[0]:.3g} at {names[0]} to {sizes[-1]:.3g} at {names[-1]}."
    if len(steps) > 1 and np.sort(steps)[-1] > max(total / 2, 2 * np.sort(steps)[-2]):
        names = names[int(steps.argmax()) + 1 :]
        text += f" Most of that comes at {names[0]}, by a factor of {math.exp(min(steps.max(), 700)):.3g}."
    return Finding(kind, tuple(names[:: -1 if is_gradient else 1]), statistic, "layer", text)


def _outlier(chain: _Chain) -> Finding | None:
    """A layer norm after a faulty branch hides it from every later layer, but not from its own kind."""
    statistic, pattern, names, sizes, _ = chain
    usual = int(np.argsort(sizes)[len(sizes) // 2])
    gaps = np.abs(np.log(sizes) - np.log(sizes[usual]))
    far = [each for each, gap in enumerate(gaps) if gap >= math.log(_DRASTIC) and chain.differ(each, usual)]
    if len(names) < 3 or not far:
        return None
    layers, kin = tuple(names[each] for each in far), pattern if pattern.strip("*") else "the layers"
    text = f"{listed(layers)} stand{'s' * (len(far) == 1)} out among {kin}: the RMS is {sizes[far[0]]:.3g} at "
    return Finding("stands out", layers, statistic, "", text + f"{layers[0]}, and their median is {sizes[usual]:.3g}.")


def along_an_axis(slopes: xr.Dataset, axis: str) -> Iterator[Finding]:
    """`slopes` is over `layer` alone, and has each statistic's slope under that statistic's name."""
    for statistic, (low, high) in STEADY_SLOPES.items():
        if statistic not in slopes:
            continue
        slope, se, reliable = (slopes[statistic + end].values for end in ("", SE, RELIABLE))
        noise = RESOLVED_AT * se
        # Past the steady band, and clear of the slope that a sound layer has at that end of it.
        explodes, vanishes = (slope > high) & (slope > noise), (slope < low) & (slope + noise < low + high)
        unclear = ~explodes & ~vanishes & ((slope + noise > 2 * high) | (slope - noise < low - high))
        of_what = "RMS" if statistic == "layer_rms" else "gradient"
        for kind, where in (("explodes", explodes), ("vanishes", vanishes), ("unclear", unclear)):
            if not (layers := tuple(slopes["layer"].values[where].tolist())):
                continue
            if kind == "unclear":
                text = f"The draws are too few to tell how the {of_what} of {listed(layers)} changes with {axis}."
            else:
                text = f"The {of_what} of {listed(layers)} {kind} as {axis} grows: "
                text += _power(axis, slope[where], se[where], layers[0])
                text += "" if reliable[where][0] else " That error bar cannot be trusted; draw more."
            yield Finding(kind, layers, statistic, axis, text)


def _power(axis: str, slopes: np.ndarray, errors: np.ndarray, first: str) -> str:
    power = f"{axis}^({slopes[0]:.2f} ± {max(errors[0], 0.01):.2f})"
    if len(slopes) == 1:
        return f"it goes as {power}."
    return f"{first} goes as {power}, and their powers span {slopes.min():.2f} to {slopes.max():.2f}."

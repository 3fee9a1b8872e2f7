"""How complete a store is. This reads its JSON and statistics alone, so no code that it names is run."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gmdist.sweep.chunks import chunks_present
from gmdist.sweep.layout import Layout
from gmdist.sweep.plan import missing_chunks
from gmdist.sweep.store import Store

_EXAMPLES = 5


@dataclass(frozen=True)
class Status:
    layout: Layout
    missing: np.ndarray
    #: None when there are no statistics; otherwise whether they cover every draw that counts.
    statistics_current: bool | None
    #: Each reason for a NaN, with the number of cells that have it and one of them.
    notes: dict[str, tuple[int, str]]

    def lines(self) -> list[str]:
        geometry, counts = self.layout.geometry, self.layout.n_samples
        asked, total = counts > 0, int(geometry.chunks(counts).sum())
        least, most = counts[asked].min(), counts.max()
        state = {None: "none yet", False: "out of date", True: "up to date"}[self.statistics_current]
        lines = [
            f"grid: {' × '.join(f'{name} ({len(values)})' for name, values in geometry.axes.items()) or 'one cell'}",
            f"samples: {least:,}" + f" to {most:,}" * bool(most > least) + " a cell",
            f"cells: {(asked & (self.missing == 0)).sum():,} of {asked.sum():,} complete",
            f"chunks: {total - self.missing.sum():,} of {total:,} present",
            f"statistics: {state}",
        ]
        for cell in np.flatnonzero(self.missing)[:_EXAMPLES]:
            lines.append(f"missing: {self.missing[cell]:,} chunks of {describe(geometry.point(int(cell)))}")
        if self.missing.any() or not self.statistics_current:
            lines.append("Rerun `gmdist run` with the same spec and store to finish.")
        return lines + [f"NaN in {count:,} cells, such as {cell}: {note}" for note, (count, cell) in self.notes.items()]


def describe(point: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items()) or "the only cell"


def status(location: str) -> Status:
    store = Store(location)
    layout = store.require_layout()
    present = chunks_present(store.objects, layout)
    missing = np.array([len(missing_chunks(layout, present, cell)) for cell in range(len(layout.n_samples))])
    stats = store.read_statistics()
    if stats is None:
        return Status(layout, missing, None, {})
    reduced = {name: stats[name].values.tolist() for name in layout.geometry.axes}
    cells, counted = layout.geometry.cells_of(reduced), np.zeros_like(layout.n_samples)
    counted[cells] = stats["n_samples"].values.ravel()
    notes = stats["note"].values.ravel().tolist()
    reasons = {
        note: (count, describe(layout.geometry.point(int(cells[notes.index(note)]))))
        for note, count in Counter(notes).items()
        if note
    }
    return Status(layout, missing, bool((counted == layout.n_samples).all()), reasons)

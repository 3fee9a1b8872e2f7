"""A sweep of Bayesian inference and of trained networks. A sample is one repeat, on its own subsets of the data."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from gmdist.errors import GmdistError, whole_number
from gmdist.inference.likelihood import VARIANCES, Prior
from gmdist.inference.tuning import tuned_axes
from gmdist.io.datasets import IMAGES, SOURCES, data_folder
from gmdist.io.own_code.snapshot import Snapshot
from gmdist.network import Network
from gmdist.network.template import NetworkTemplate, entries, fields_at
from gmdist.sampling.identity import canonical_form
from gmdist.stats.companions import FLOOR, SE
from gmdist.summary.result import CellResult
from gmdist.summary.variables import add_note, gather
from gmdist.sweep.experiments.inference import results as results_of
from gmdist.sweep.experiments.inference.cell import InferenceCell, Setting
from gmdist.sweep.experiments.inference.data import Source, check_noise_units, design_for, note_on_copies, read_data
from gmdist.sweep.experiments.inference.trained import architecture_on
from gmdist.sweep.spec.grid import Point, checked_axes, distinct
from gmdist.sweep.spec.schema import Inference, Spec
from gmdist.sweep.store.layout import Layout
from gmdist.theory.kernels.kernel import Kernel
from gmdist.theory.kernels.nngp import require_kernel


class InferenceExperiment:
    reserved = frozenset([*results_of.LONG_NAMES, *results_of.DIMENSIONS, "selected", "n_samples", "note"])

    def __init__(self, spec: Spec, table: Inference, code: Snapshot) -> None:
        spec.refuse("an inference sweep", "inputs", "by_layer", "joint", "model", "model_arguments", "record")
        self.code, folder, axes = code, code.folder, checked_axes(spec.grid)
        if "train_size" in axes:
            if table.train_size is not None:
                raise GmdistError("grid.train_size: is also set in [inference]; keep one of the two")
            axes["train_size"] = [whole_number("grid.train_size", value, 2, 10**9) for value in axes["train_size"]]
        self._template = NetworkTemplate(spec.network, axes, ("train_size",))
        self.axes, self.network_table, name = distinct(self._template.axes), self._template.fields, table.data.lower()
        given = None if table.folder is None else folder / Path(table.folder).expanduser()
        source = name if name in IMAGES else str(folder / Path(table.data).expanduser())
        self.source = Source(
            source, data_folder(name, given) if name in SOURCES else None, table.target, tuple(table.drop)
        )
        read_data.cache_clear()  # the file may have changed since an earlier call in this process
        data, self.digest = read_data(self.source, None)
        self.design, self.features = design_for(table, spec.seed, data), data.x_train.shape[1]
        self._most = self.design.pool_size(data) - self.design.validation_size
        self._train_size = table.train_size or self._most
        self.validation_share, self.max_epochs = self.design.validation_share(data), table.max_epochs
        # The named sets keep the paper's settings, which interpolate. On a table, what is left out is fitted.
        self._is_table, self._precision = name not in IMAGES, spec.precision
        self._noise = 1e-10 if table.noise is None and not self._is_table else table.noise
        self._targets = len(np.unique(np.r_[data.y_train, data.y_test])) if self.design.classify else 1
        self._target_variance = None if self.design.classify else float(data.y_train.var())
        self.estimates = tuple(score for score in results_of.SCORES if self.design.classify or score.endswith("error"))
        self._settings = {
            "data": "file" if self._is_table else name,
            "contents": self.digest,
            **vars(self.design),
            "noise": self._noise,
            "max_epochs": self.max_epochs,
        }
        self.keeps_groups = True
        self.identity = {"inference": self._settings | {"keeps_groups": True}}
        fixed_size = {} if "train_size" in axes else {"train_size": self._train_size}
        self.description = {"inference": self._settings | fixed_size}

    def continuing(self, old: Layout) -> Self:
        """A store that 0.1.0 or 0.2.0 began has no scores by group, and goes on without them."""
        stored = old.identity.get("inference")
        if stored is None or "keeps_groups" in stored:
            return self
        if self._is_table and stored["contents"] == self.digest:
            self._require_fixed_settings(old)
        experiment = copy.copy(self)
        experiment.keeps_groups, experiment.identity = False, {"inference": self._settings}
        return experiment

    def _require_fixed_settings(self, old: Layout) -> None:
        """Those releases fitted nothing, so the same spec meant other models to them."""
        lines = [f"noise = {old.identity['inference']['noise']} in [inference]"] if self._noise is None else []
        drawn = (old.geometry.point(cell) for cell in np.flatnonzero(old.n_samples).tolist())
        # Only the shape is read, since building an activation that a store names would run its code.
        shape = {field: value for field, value in old.network.items() if field in ("width", "widths", "depth")}
        if any(math.inf in Network(**fields_at(shape, point)).widths for point in drawn):
            lines += [
                f"{name} = {old.network[name]} in [network]"
                for name in self._left_out(self.network_table)
                if isinstance(old.network.get(name), float)
            ]
        if lines:
            raise GmdistError(
                "store: it was drawn with fixed values of what this spec leaves to be fitted; "
                f"write {', '.join(lines)}, or choose another --store"
            )

    def _left_out(self, table: Mapping[str, Any]) -> tuple[str, ...]:
        """The variances that an NNGP fits. An `init` gives both, and an axis stands in the table as its name."""
        given = {entry.key for entry in entries(table) if entry.value is not None}
        return tuple(name for name in VARIANCES if self._is_table and given.isdisjoint([name, "init"]))

    @property
    def _setting(self) -> Setting:
        return Setting(
            source=self.source,
            digest=self.digest,
            design=self.design,
            features=self.features,
            validation_share=self.validation_share,
            max_epochs=self.max_epochs,
            scores=self.estimates,
            keeps_groups=self.keeps_groups,
            code=self.code,
        )

    def cell(self, point: Point) -> InferenceCell:
        network, size = self._template.at(point), point.get("train_size", self._train_size)
        if not 2 <= size <= self._most:
            raise GmdistError(
                f"train_size: {size:,} is asked for, "
                f"but {max(self._most, 0):,} rows are left after validation and testing"
            )
        if not network.has_infinite_layers:  # it is trained, so there is no likelihood to fit anything by
            architecture = architecture_on(network, self.source.name, self.features, self._targets)
            return InferenceCell(self._setting, Prior(Kernel(network), (), 0.0), size, architecture)
        require_kernel(network)
        if set(network.widths) != {math.inf}:
            raise GmdistError("widths: mixes finite and infinite layers; make them all one or the other")
        prior = Prior(Kernel(network), self._left_out(self.network_table), self._noise)
        if self._target_variance is not None:
            check_noise_units(prior, self._target_variance)
        return InferenceCell(self._setting, prior, size)

    def cell_identity(self, point: Point, network_table: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A variance that is fitted is None, as the noise is in `identity`."""
        table = network_table or self.network_table
        network = Network(**fields_at(table, point))
        fitted = self._left_out(table) if network.has_infinite_layers else ()
        # Format 1 has None where every row was used.
        return {
            "network": canonical_form(network) | dict.fromkeys(fitted),
            "train_size": point.get("train_size", self._train_size) or self._most,
        }

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset:
        stats = xr.Dataset(gather(results, coords, results_of.describe), coords)
        if self._precision is not None and (name := self._precision.statistic) in stats:
            _note_if_out_of_reach(stats, name, self._precision.relative_error)
        if self._is_table:
            add_note(stats, stats["n_samples"] > 0, note_on_copies(read_data(self.source, self.digest)[0], self.design))
        # Accuracy decides where there is one, and the error breaks its ties.
        merit = (stats.get("validation_accuracy", 0) - 1e-9 * stats["validation_error"]).fillna(-np.inf)
        selected = (merit == merit.max(tuned_axes(self.network_table, coords))) & np.isfinite(merit)
        return stats.assign(
            selected=selected.drop_attrs().assign_attrs(long_name="whether validation chose this depth and variances")
        )


def _note_if_out_of_reach(stats: xr.Dataset, score: str, relative_error: float) -> None:
    size = f"{score.partition('_')[0]}_size"
    advice = f"precision: more repeats cannot reach it, since the rows are too few; raise {size}"
    add_note(stats, stats[score + SE + FLOOR] > relative_error * stats[score], advice)

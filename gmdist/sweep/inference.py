"""A sweep of Bayesian inference and of trained networks. A sample is one repeat, on its own subsets of the data."""

import copy
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from gmdist.compute import resolve_device
from gmdist.errors import GmdistError, whole_number
from gmdist.inference.likelihood import MOST_ROWS, VARIANCES, Prior
from gmdist.inference.places import InProcess, OnCluster, Place
from gmdist.inference.posterior import factor_bytes
from gmdist.inference.trials import Design, trial
from gmdist.io.datasets import IMAGES, SOURCES, Dataset, data_folder, load_dataset
from gmdist.network import Network
from gmdist.network.template import NetworkTemplate, fields_at
from gmdist.own_code.snapshot import Snapshot
from gmdist.sampling.identity import canonical_form
from gmdist.stats.reduction import Statistic
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Pass, whole_pass
from gmdist.summary.variables import gather
from gmdist.sweep import inference_results
from gmdist.sweep.experiment import Needs
from gmdist.sweep.grid import Point, checked_axes, distinct
from gmdist.sweep.spec import Inference, Spec
from gmdist.sweep.store.layout import Layout
from gmdist.theory.nngp import require_kernel

#: Validation chooses among these. Other axes, such as width, are what is being compared.
_TUNED = ("depth", "weight_variance", "bias_variance", "init")
_FLOPS, _TRAINING_PASSES, _MOST_CLASSES = 3e10, 150, 1000
#: About how many kernels are made and factored to fit the variances.
_LIKELIHOODS = 80


class _Source(NamedTuple):
    name: str
    folder: Path | None
    target: str | None
    drop: tuple[str, ...]


@lru_cache(maxsize=1)
def _data(source: _Source, expected: str | None) -> tuple[Dataset, str]:
    columns: dict[str, Any] = {"target": source.target} | ({"drop": list(source.drop)} if source.drop else {})
    data, digest = load_dataset(source.name, source.folder, **columns), hashlib.sha256()
    for array in vars(data).values():
        digest.update(array.tobytes())
    if expected not in (None, found := digest.hexdigest()[:16]):
        raise GmdistError(
            f"data: a worker reads other contents from {source.folder or source.name}; put it on a shared filesystem"
        )
    return data, found


@contextmanager
def _place_for(size: float, threads: int, code: Snapshot) -> Iterator[Place]:
    """This worker, unless the factor would crowd it; then the whole cluster, one such cell at a time."""
    import distributed

    try:
        limit = distributed.get_worker().memory_manager.memory_limit
    except ValueError:
        limit = None
    if not limit or size < 0.6 * limit:
        yield InProcess(threads)
        return
    with distributed.worker_client() as client, distributed.Lock("gmdist-large-kernel"):
        yield OnCluster(client, code.call)


@dataclass(frozen=True)
class InferenceCell:
    experiment: "InferenceExperiment"
    prior: Prior
    train_size: int

    @property
    def network(self) -> Network:
        return self.prior.network

    @cached_property
    def needs(self) -> Needs:
        design, n, features = self.experiment.design, self.train_size, self.experiment.features
        if infinite := math.inf in self.network.widths:
            entry = 2 * features + 100 * self.network.depth
            flops = n**3 / 3 + 1000 * n**2 + entry * n * (n / 2 + design.validation_size + design.test_size)
            fitted_on = min(n, MOST_ROWS) if self.prior.n_fitted else 0
            flops += _LIKELIHOODS * (fitted_on**3 / 3 + entry * fitted_on**2 / 2)
        else:
            weights = sum(a * b for a, b in itertools.pairwise([features, *self.network.widths]))
            flops = _TRAINING_PASSES * (3 * n + design.validation_size) * (weights + 1e5)
        arrays = {name: inference_results.array_spec(name, design) for name in self._array_names()}
        rows = n + design.validation_size + design.test_size
        working_bytes = 16 * rows * features + (factor_bytes(n, features) if infinite else 16 * weights)
        return Needs(arrays, 0.05 + flops / _FLOPS, 1, working_bytes, 1000, self.network.nonlinearity.witnesses())

    def _array_names(self) -> list[str]:
        scores = self.experiment.estimates
        names = [
            *scores,
            *(inference_results.OF_NNGP if math.inf in self.network.widths else inference_results.OF_TRAINING),
        ]
        if self.prior.n_fitted:
            names += [f"fitted_{name}" for name in (*self.prior.fitted_variances, "scale")]
        return names + [f"{score}_by_group" for score in scores if self.experiment.keeps_groups]

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        experiment, rows = self.experiment, []
        size = factor_bytes(self.train_size, experiment.features) if math.inf in self.network.widths else 0
        for repeat in samples:
            parts = experiment.design.split(_data(experiment.source, experiment.digest)[0], repeat, self.train_size)
            seed = int(np.random.SeedSequence([repeat, experiment.design.seed]).generate_state(1)[0])
            with _place_for(size, threads, experiment.code) as place:
                options: dict[str, Any] = {"seed": seed, "place": place, "device": resolve_device(device)}
                rows.append(trial(self.prior, parts, max_epochs=experiment.max_epochs, **options))
        return {name: np.array([row[name] for row in rows], float) for name in self.needs.arrays}

    def first_pass(self) -> Pass[Any]:
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: 0, int))

    def second_pass(self, first: Any) -> Pass[CellResult]:
        finish = partial(inference_results.over_repeats, self.experiment.design, self.experiment.validation_share)
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: [draws], finish, list.__add__))


class InferenceExperiment:
    reserved = frozenset(
        [*inference_results.LONG_NAMES, *inference_results.DIMENSIONS, "selected", "n_samples", "note"]
    )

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
        self.source = _Source(
            source, data_folder(name, given) if name in SOURCES else None, table.target, tuple(table.drop)
        )
        _data.cache_clear()  # the file may have changed since an earlier call in this process
        data, self.digest = _data(self.source, None)
        self.design, self.features = _design(table, spec.seed, data), data.x_train.shape[1]
        self._most = self.design.pool_size(data) - self.design.validation_size
        self._train_size = table.train_size or self._most
        self.validation_share, self.max_epochs = self.design.validation_share(data), table.max_epochs
        # The named sets keep the paper's settings, which interpolate. On a table, what is left out is fitted.
        self._is_table, self._precision = name not in IMAGES, spec.precision
        self._noise = 1e-10 if table.noise is None and not self._is_table else table.noise
        self.estimates = tuple(
            score for score in inference_results.SCORES if self.design.classify or score.endswith("error")
        )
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
        lines = [f"noise = {old.identity['inference']['noise']} in [inference]"] * (self._noise is None)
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
        return tuple(name for name in VARIANCES if self._is_table and "init" not in table and table.get(name) is None)

    def cell(self, point: Point) -> InferenceCell:
        network, size = self._template.at(point), point.get("train_size", self._train_size)
        if not 2 <= size <= self._most:
            raise GmdistError(
                f"train_size: {size:,} is asked for, "
                f"but {max(self._most, 0):,} rows are left after validation and testing"
            )
        if math.inf not in network.widths:  # it is trained, so there is no likelihood to fit anything by
            return InferenceCell(self, Prior(network, (), 0.0), size)
        require_kernel(network)
        if set(network.widths) != {math.inf}:
            raise GmdistError("widths: mixes finite and infinite layers; make them all one or the other")
        return InferenceCell(self, Prior(network, self._left_out(self.network_table), self._noise), size)

    def cell_identity(self, point: Point, network_table: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A variance that is fitted is None, as the noise is in `identity`."""
        table = network_table or self.network_table
        network = Network(**fields_at(table, point))
        fitted = self._left_out(table) if math.inf in network.widths else ()
        # Format 1 has None where every row was used.
        return {
            "network": canonical_form(network) | dict.fromkeys(fitted),
            "train_size": point.get("train_size", self._train_size) or self._most,
        }

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset:
        stats = xr.Dataset(gather(results, coords, inference_results.describe), coords)
        if self._precision is not None and (name := self._precision.statistic) in stats:
            _note_if_out_of_reach(stats, name, self._precision.relative_error)
        # Accuracy decides where there is one, and the error breaks its ties.
        merit = (stats.get("validation_accuracy", 0) - 1e-9 * stats["validation_error"]).fillna(-np.inf)
        tuned = [axis for axis in coords if any(self._template.fields.get(field) == axis for field in _TUNED)]
        selected = (merit == merit.max(tuned)) & np.isfinite(merit)
        return stats.assign(
            selected=selected.drop_attrs().assign_attrs(long_name="whether validation chose this depth and variances")
        )


def _note_if_out_of_reach(stats: xr.Dataset, score: str, relative_error: float) -> None:
    size, notes = f"{score.partition('_')[0]}_size", stats["note"].values
    advice = f"precision: more repeats cannot reach it, since the rows are too few; raise {size}"
    for index in map(tuple, np.argwhere((stats[f"{score}_se_floor"] > relative_error * stats[score]).values)):
        notes[index] = "; ".join(filter(None, [notes[index], advice]))


def _design(table: Inference, seed: int, data: Dataset) -> Design:
    labels, rows = data.y_train, len(data.x_train)
    numeric = labels.dtype.kind in "iuf"
    task = table.task or ("classification" if table.data.lower() in IMAGES or not numeric else None)
    if task is None and (labels % 1 == 0).all() and len(np.unique(labels)) > 2:
        raise GmdistError("inference.task: the targets are whole numbers; say 'classification' or 'regression'")
    classes = len(np.unique(labels))
    classify = task == "classification" or (task is None and classes == 2)
    if not (2 <= classes <= _MOST_CLASSES if classify else numeric):
        raise GmdistError(
            f"inference.target: {classes:,} distinct values of type {labels.dtype} do not suit {task}; check the column"
        )
    test_size = table.test_size or len(data.x_test) or max(rows // 5, 1)
    if len(data.x_test) and test_size > len(data.x_test):
        raise GmdistError(f"inference.test_size: must be at most {len(data.x_test):,}, the size of the test set")
    preprocess = table.preprocess or ("rows" if table.data.lower() in IMAGES else "columns")
    return Design(
        seed,
        classify,
        preprocess,
        table.subset == "random",
        table.validation_size or min(max(rows // 6, 1), 10_000),
        test_size,
    )

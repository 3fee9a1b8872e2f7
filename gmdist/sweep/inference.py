"""A sweep of Bayesian inference and of trained networks. A sample is one repeat, on its own subsets of the data."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from gmdist.compute import resolve_device
from gmdist.errors import GmdistError, whole_number
from gmdist.inference.places import InProcess, OnCluster, Place
from gmdist.inference.posterior import factor_bytes
from gmdist.inference.trials import VARIANCE_BINS, Design, trial
from gmdist.io.datasets import IMAGES, SOURCES, Dataset, data_folder, load_dataset
from gmdist.network import Network
from gmdist.network.template import NetworkTemplate, fields_at
from gmdist.own_code.snapshot import Snapshot
from gmdist.sampling.identity import canonical_form
from gmdist.stats.reduction import Statistic
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Pass, whole_pass
from gmdist.summary.variables import gather
from gmdist.sweep.experiment import ArraySpec, Needs
from gmdist.sweep.grid import Point, checked_axes, distinct
from gmdist.sweep.spec import Inference, Spec
from gmdist.theory.nngp import require_kernel

_SCORES = {
    "validation_accuracy": "accuracy on the validation data",
    "test_accuracy": "accuracy on the test data",
    "validation_error": "mean squared error on the validation data",
    "test_error": "mean squared error on the test data",
}
_OF_TRAINING = {"learning_rate": "learning rate that validation chose", "epochs": "epoch that validation chose"}
_BINNED = {
    "predicted_variance": "mean posterior variance of a tenth of the test points, sorted by it",
    "binned_error": "mean squared error of that tenth",
}
_OF_NNGP = {"noise": "noise variance that was used, jitter included", **_BINNED}
_LONG_NAMES = _SCORES | _OF_TRAINING | _OF_NNGP
#: Validation chooses among these. Other axes, such as width, are what is being compared.
_TUNED = ("depth", "weight_variance", "bias_variance", "init")
_FLOPS, _TRAINING_PASSES, _MOST_CLASSES = 3e10, 150, 1000


@lru_cache(maxsize=1)
def _data(source: tuple[str, Path | None, str | None], expected: str | None) -> tuple[Dataset, str]:
    data, digest = load_dataset(source[0], source[1], target=source[2]), hashlib.sha256()
    for array in vars(data).values():
        digest.update(array.tobytes())
    if expected not in (None, found := digest.hexdigest()[:16]):
        raise GmdistError(
            f"data: a worker reads other contents from {source[1] or source[0]}; put it on a shared filesystem"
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
    network: Network
    train_size: int

    @cached_property
    def needs(self) -> Needs:
        design, n, features = self.experiment.design, self.train_size, self.experiment.features
        if infinite := math.inf in self.network.widths:
            entry = 2 * features + 100 * self.network.depth
            flops = n**3 / 3 + 1000 * n**2 + entry * n * (n / 2 + design.validation_size + design.test_size)
        else:
            weights = sum(a * b for a, b in itertools.pairwise([features, *self.network.widths]))
            flops = _TRAINING_PASSES * (3 * n + design.validation_size) * (weights + 1e5)
        names = [*self.experiment.estimates, *(_OF_NNGP if infinite else _OF_TRAINING)]
        arrays = {
            name: ArraySpec(_dims(name), (VARIANCE_BINS,) * (name in _BINNED), _LONG_NAMES[name]) for name in names
        }
        rows = n + design.validation_size + design.test_size
        working_bytes = 16 * rows * features + (factor_bytes(n, features) if infinite else 16 * weights)
        return Needs(arrays, 0.05 + flops / _FLOPS, 1, working_bytes, 1000, self.network.nonlinearity.witnesses)

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        experiment, rows = self.experiment, []
        size = factor_bytes(self.train_size, experiment.features) if math.inf in self.network.widths else 0
        for repeat in samples:
            parts = experiment.design.split(_data(experiment.source, experiment.digest)[0], repeat, self.train_size)
            seed = int(np.random.SeedSequence([repeat, experiment.design.seed]).generate_state(1)[0])
            with _place_for(size, threads, experiment.code) as place:
                options = {"seed": seed, "place": place, "device": resolve_device(device), **experiment.options}
                rows.append(trial(self.network, parts, **options))
        return {name: np.array([row[name] for row in rows], float) for name in self.needs.arrays}

    def first_pass(self) -> Pass[Any]:
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: 0, int))

    def second_pass(self, first: Any) -> Pass[CellResult]:
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: [draws], _over_repeats, list.__add__))


def _dims(name: str) -> tuple[str, ...]:
    return ("variance_bin",) * (name.removesuffix("_se") in _BINNED)


def _over_repeats(parts: list[dict[str, np.ndarray]]) -> CellResult:
    values = {}
    for name in parts[0]:
        repeats = np.concatenate([part[name] for part in parts])
        values[name] = np.asarray(repeats.mean(axis=0))
        variance = repeats.var(axis=0, ddof=1) if len(repeats) > 1 else values[name] * np.nan
        values[f"{name}_se"] = np.asarray(np.sqrt(variance / len(repeats)))
    return CellResult(len(repeats), values, "standard errors: they need two repeats" * (len(repeats) < 2))


class InferenceExperiment:
    reserved = frozenset(
        [*_LONG_NAMES, *(f"{name}_se" for name in _LONG_NAMES), "variance_bin", "selected", "n_samples", "note"]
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
        self.source = source, data_folder(name, given) if name in SOURCES else None, table.target
        _data.cache_clear()  # the file may have changed since an earlier call in this process
        data, self.digest = _data(self.source, None)
        self.design, self.features = _design(table, spec.seed, data), data.x_train.shape[1]
        self._most = self.design.pool_size(data) - self.design.validation_size
        self._train_size = table.train_size or self._most
        # Exact interpolation suits images. In a table, rows repeat and targets are noisy.
        noise = (1e-10 if name in IMAGES else 1e-2) if table.noise is None else table.noise
        self.options: dict[str, Any] = {"noise": noise, "max_epochs": table.max_epochs}
        self.estimates = tuple(score for score in _SCORES if self.design.classify or score.endswith("error"))
        settings = {"data": name if name in IMAGES else "file", "contents": self.digest}
        self.identity = {"inference": settings | vars(self.design) | self.options}
        fixed_size = {} if "train_size" in axes else {"train_size": self._train_size}
        self.description = {"inference": self.identity["inference"] | fixed_size}

    def cell(self, point: Point) -> InferenceCell:
        network, size = self._template.at(point), point.get("train_size", self._train_size)
        if not 2 <= size <= self._most:
            raise GmdistError(
                f"train_size: {size:,} is asked for, "
                f"but {max(self._most, 0):,} rows are left after validation and testing"
            )
        if math.inf in network.widths:
            require_kernel(network)
            if set(network.widths) != {math.inf}:
                raise GmdistError("widths: mixes finite and infinite layers; make them all one or the other")
        return InferenceCell(self, network, size)

    def cell_identity(self, point: Point, network_table: Mapping[str, Any] | None = None) -> dict[str, Any]:
        network = Network(**fields_at(network_table or self.network_table, point))
        # Format 1 has None where every row was used.
        return {
            "network": canonical_form(network),
            "train_size": point.get("train_size", self._train_size) or self._most,
        }

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset:
        def describe(name: str) -> tuple[tuple[str, ...], str]:
            return _dims(name), _LONG_NAMES.get(name) or f"standard error, over repeats, of {_LONG_NAMES[name[:-3]]}"

        stats = xr.Dataset(gather(results, coords, describe), coords)
        # Accuracy decides where there is one, and the error breaks its ties.
        merit = (stats.get("validation_accuracy", 0) - 1e-9 * stats["validation_error"]).fillna(-np.inf)
        tuned = [axis for axis in coords if any(self._template.fields.get(field) == axis for field in _TUNED)]
        selected = (merit == merit.max(tuned)) & np.isfinite(merit)
        return stats.assign(
            selected=selected.drop_attrs().assign_attrs(long_name="whether validation chose this depth and variances")
        )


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

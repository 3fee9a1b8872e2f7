"""A sweep over a user's own torch module. The grid's axes are its factory's keyword arguments."""

import copy
import inspect
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from gmdist.errors import GmdistError, whole_number
from gmdist.io.arrays import read_numbers
from gmdist.io.own_code.names import resolve
from gmdist.network.inputs import MAX_INPUT_VALUES
from gmdist.runtime.devices import resolve_device
from gmdist.sampling.ensemble import MAX_SAMPLES, MIN_SAMPLES
from gmdist.sampling.modules.api import dims_of, long_name
from gmdist.sampling.modules.inputs import as_module_inputs
from gmdist.sampling.modules.observe import Watch
from gmdist.sampling.modules.record import checked_record
from gmdist.sampling.modules.repeats import refuse_repeats, stretch_digests
from gmdist.sampling.modules.sampler import TURNED_OFF, ModuleEnsemble
from gmdist.stats.reduction import Statistic
from gmdist.summary.passes import check_columns, module_extents, module_statistics
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Pass, whole_pass
from gmdist.summary.variables import ALL_NAMES, OF_OUTPUTS, assemble, result_bytes
from gmdist.sweep.experiments.base import Needs
from gmdist.sweep.spec.grid import Point, checked_axes, distinct
from gmdist.sweep.spec.schema import Spec
from gmdist.sweep.store.arrays import ArraySpec
from gmdist.sweep.store.layout import Layout

_MAX_RECORDED_VALUES = 2**16
_MAX_RECORDED_NAMES = 32


@dataclass(frozen=True)
class ModuleCell:
    ensemble: ModuleEnsemble

    @cached_property
    def needs(self) -> Needs:
        """From a trial, which also finds a factory that fails before anything is written."""
        first = self._tried(1)["output"].ravel()
        start, trial = time.perf_counter(), self._tried(2)
        method = self.ensemble.method
        seconds = (time.perf_counter() - start) / max(method.block if method.replay else 0, 2)
        shapes = {name: np.atleast_3d(array).shape[1:] for name, array in trial.items()}
        check_columns(shapes["output"])
        for name, shape in shapes.items():
            if math.prod(shape) > _MAX_RECORDED_VALUES:
                raise GmdistError(
                    f"record: {name} has shape {shapes[name]}, past the limit of {_MAX_RECORDED_VALUES:,} values"
                )
        shapes["output"] = trial["output"].shape[1:]
        arrays = {name: ArraySpec(dims_of(name, len(shape)), shape, long_name(name)) for name, shape in shapes.items()}
        outputs = trial["output"].ravel()
        # A factory with a generator of its own does not repeat itself, so nothing can be held against it.
        repeats = np.array_equal(first, outputs[: len(first)]) and np.isfinite(outputs).all()
        name = f"model: with {dict(sorted(self.ensemble.arguments.items()))}, it"
        witnesses = {name: outputs[:: len(outputs) // 16 + 1].tolist()} if repeats else {}
        if not self.ensemble.loop_because:  # so that no worker, and no later run, draws a cell in the other way
            witnesses = {_choice_at(self.ensemble.arguments): [float(method.replay is not None)]} | witnesses
        inputs, *units = shapes["output"]
        working, results = method.replay.working_bytes if method.replay else 0, math.prod(units) * result_bytes(inputs)
        return Needs(arrays, seconds, method.block, working, results, witnesses, sampled_by=str(method))

    def _tried(self, count: int) -> dict[str, np.ndarray]:
        try:
            return self.ensemble.draw(range(count))
        except GmdistError:
            raise
        except Exception as error:
            raise GmdistError(f"model: with {dict(self.ensemble.arguments)}, it raised {error!r:.300}") from error

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        draws = self.ensemble.draw(samples, resolve_device(device))
        for name, shape in self.needs.shapes.items():
            if draws[name].shape[1:] != shape:
                raise GmdistError(f"{name}: must be computed once in each pass, always with the same shape")
        return draws

    def first_pass(self) -> Pass[Any]:
        """It also looks for repeats, which a generator that is seeded on import gives on each new worker."""
        repeats: Statistic[Any, None] = Statistic(
            lambda draws, start: [stretch_digests(draws["output"])],
            lambda parts: refuse_repeats(np.concatenate(parts)),
            list.__add__,
        )
        extents = module_extents(self.needs.shapes["output"])
        return Pass([*extents.sections, *whole_pass(["output"], repeats).sections], extents.join)

    def second_pass(self, first: Any) -> Pass[CellResult]:
        return module_statistics(first)


class ModuleExperiment:
    estimates = OF_OUTPUTS

    def __init__(self, spec: Spec, folder: Path) -> None:
        spec.refuse("a sweep of a `model`", "network", "by_layer", "keep", "joint")
        whole_number("samples", spec.samples, MIN_SAMPLES, MAX_SAMPLES)
        if not (isinstance(spec.model, str) or callable(spec.model)):
            raise GmdistError(f"model: must be 'module:factory', not {spec.model!r}")
        inputs = read_numbers(folder / Path(spec.inputs).expanduser()) if isinstance(spec.inputs, str) else spec.inputs
        self._inputs = as_module_inputs(inputs)
        if (
            sum(each.numel() for each in self._inputs.tensors) > MAX_INPUT_VALUES
            or len(spec.record) > _MAX_RECORDED_NAMES
        ):
            raise GmdistError(
                f"inputs: past the limit of {MAX_INPUT_VALUES:,} numbers and {_MAX_RECORDED_NAMES} recorded names"
            )
        self._model, self._seed, self._record = spec.model, spec.seed, checked_record(spec.record)
        self._fixed = {name: _plain_argument(name, value) for name, value in spec.model_arguments.items()}
        self.axes = distinct(checked_axes(spec.grid))
        self.network_table: dict[str, Any] = {}
        self.reserved = frozenset(
            [*ALL_NAMES, "sampled_by", "output", *self._record, *(f"{name}_unit" for name in self._record)]
        )
        try:
            inspect.signature(self._factory()).bind(**self._fixed, **self.axes)
        except TypeError as error:
            raise GmdistError(
                f"grid: the factory does not take these axes ({error}); make them match its arguments"
            ) from None
        self.identity = {
            "seed": spec.seed,
            "model": spec.model if isinstance(spec.model, str) else getattr(spec.model, "__qualname__", "callable"),
            "model_arguments": self._fixed,
            "record": sorted(self._record),
            "inputs": self._inputs.summary(),
            "batches": spec.batches,
        }
        self.description = self.identity
        self._loop_because = "" if spec.batches else TURNED_OFF

    def _factory(self) -> Callable[..., Any]:
        """By name each time, so that a worker imports it for itself."""
        return resolve("model", self._model) if isinstance(self._model, str) else self._model

    def continuing(self, old: Layout) -> Self:
        """A store that the loop began goes on with it. Those of earlier releases do not say so."""
        if old.identity.get("batches") or self.identity["batches"] is old.identity.get("batches"):
            return self
        other = copy.copy(self)
        other._loop_because = "the store was begun with it"
        kept = {"batches": False} if "batches" in old.identity else {}
        other.identity = {key: value for key, value in self.identity.items() if key != "batches"} | kept
        other.description = self.description | {"batches": False}
        return other

    def cell(self, point: Point) -> ModuleCell:
        ensemble = ModuleEnsemble(self._factory(), self._inputs, self._seed, Watch(self._record), self._fixed | point)
        return ModuleCell(replace(ensemble, loop_because=self._loop_because))

    def cell_identity(self, point: Point, network_table: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return {"grid": point}

    def assemble(self, results: Sequence[CellResult], coords: dict[str, Any]) -> xr.Dataset:
        return assemble(results, coords)


def _choice_at(arguments: Mapping[str, Any]) -> str:
    return f"model: with {dict(sorted(arguments.items()))}, the choice between batches and the loop"


def _plain_argument(name: str, value: Any) -> Any:
    """The value, once it is known that a store can record it."""
    value = value.item() if isinstance(value, np.generic) else value
    try:
        json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        raise GmdistError(
            f"model_arguments.{name}: must be numbers, text, booleans, or lists and tables of them, not {value!r:.60}"
        ) from None
    return value

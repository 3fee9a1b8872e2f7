"""One cell of an inference sweep: what it costs, and where and how its repeats run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gmdist.inference.factor import factor_bytes, room_needed
from gmdist.inference.likelihood import MOST_ROWS, Prior
from gmdist.inference.places import InProcess, Place, on_cluster
from gmdist.inference.trials import Design, trial
from gmdist.io.own_code.snapshot import Snapshot
from gmdist.network import Architecture, Network
from gmdist.runtime.devices import resolve_device
from gmdist.stats.reduction import Statistic
from gmdist.summary.result import CellResult
from gmdist.summary.sections import Pass, whole_pass
from gmdist.sweep.experiments.base import Needs
from gmdist.sweep.experiments.inference import results as results_of
from gmdist.sweep.experiments.inference.data import Source, read_data

_FLOPS, _TRAINING_PASSES, _BATCH_SIZE = 3e10, 150, 64
#: Assumed, as in `sampling/cost.py`: a GPU's float64 rate, the host's part of a repeat, and a training step's launches.
_GPU_FLOPS, _GPU_REPEAT_SECONDS, _GPU_STEP_SECONDS = 3e12, 1.0, 1e-3
#: About how many kernels are made and factored to fit the variances.
_LIKELIHOODS = 80


@contextmanager
def _place_for(size: float, threads: int, code: Snapshot, device: str = "cpu") -> Iterator[Place]:
    """This worker, unless the factor would crowd it or its card; then the whole cluster, one such cell at a time."""
    import distributed

    here = InProcess(threads, device)
    try:
        host_limit = distributed.get_worker().memory_manager.memory_limit or math.inf
    except ValueError:  # this is no worker, so there is no cluster
        room = math.inf
    else:
        room = 0.6 * host_limit if here.memory is None else here.memory
    if size <= room:
        yield here
        return
    with distributed.worker_client() as client, distributed.Lock("gmdist-large-kernel"):
        yield on_cluster(client, device, code.call)


@dataclass(frozen=True)
class Setting:
    """What every cell of a sweep shares."""

    source: Source
    #: Of the data's contents.
    digest: str
    design: Design
    features: int
    validation_share: float
    max_epochs: int
    scores: tuple[str, ...]
    keeps_groups: bool
    code: Snapshot


@dataclass(frozen=True)
class InferenceCell:
    setting: Setting
    prior: Prior
    train_size: int
    #: Of a network that is trained, at the shape of its inputs. None for an NNGP.
    architecture: Architecture | None = None

    @property
    def network(self) -> Network:
        return self.prior.network

    @cached_property
    def needs(self) -> Needs:
        design, n, features = self.setting.design, self.train_size, self.setting.features
        if self.architecture is None:
            entry = 2 * features + 100 * self.network.depth
            flops = n**3 / 3 + 1000 * n**2 + entry * n * (n / 2 + design.validation_size + design.test_size)
            fitted_on = min(n, MOST_ROWS) if self.prior.n_fitted else 0
            on_host = _LIKELIHOODS * (fitted_on**3 / 3 + entry * fitted_on**2 / 2)
            gpu_seconds = _GPU_REPEAT_SECONDS + flops / _GPU_FLOPS + on_host / _FLOPS
            flops, model_bytes = flops + on_host, factor_bytes(n, features)
        else:
            affines = self.architecture.affines
            products = sum(each.fan_in * each.width * each.uses for each in affines)  # for one row
            model_bytes = 16 * sum(each.fan_in * each.width for each in affines)
            flops = _TRAINING_PASSES * (3 * n + design.validation_size) * (products + 1e5)
            steps = _TRAINING_PASSES * n / _BATCH_SIZE
            gpu_seconds = _GPU_REPEAT_SECONDS + flops / _GPU_FLOPS + steps * _GPU_STEP_SECONDS
        arrays = {name: results_of.array_spec(name, design) for name in self._array_names()}
        rows = n + design.validation_size + design.test_size
        working_bytes = 16 * rows * features + model_bytes
        return Needs(arrays, 0.05 + flops / _FLOPS, 1, working_bytes, 1000, self.network.witnesses(), gpu_seconds)

    def _array_names(self) -> list[str]:
        scores = self.setting.scores
        names = [
            *scores,
            *(results_of.OF_NNGP if self.architecture is None else results_of.OF_TRAINING),
        ]
        if self.prior.n_fitted:
            names += [f"fitted_{name}" for name in (*self.prior.fitted_variances, "scale")]
        return names + [f"{score}_by_group" for score in scores if self.setting.keeps_groups]

    def draw(self, samples: range, device: str, threads: int) -> dict[str, np.ndarray]:
        setting, device, rows = self.setting, resolve_device(device), []
        cards = int(device != "cpu")
        size = room_needed(self.train_size, setting.features, cards) if self.architecture is None else 0
        for repeat in samples:
            parts = setting.design.split(read_data(setting.source, setting.digest)[0], repeat, self.train_size)
            if self.architecture is not None:
                channels, positions = self.architecture.input_shape
                parts = [(x.reshape(len(x), channels, *positions), y) for x, y in parts]
            seed = int(np.random.SeedSequence([repeat, setting.design.seed]).generate_state(1)[0])
            with _place_for(size, threads, setting.code, device) as place:
                rows.append(trial(self.prior, parts, seed=seed, max_epochs=setting.max_epochs, place=place))
        return {name: np.array([row[name] for row in rows], float) for name in self.needs.arrays}

    def first_pass(self) -> Pass[Any]:
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: 0, int))

    def second_pass(self, first: Any) -> Pass[CellResult]:
        finish = partial(results_of.over_repeats, self.setting.design, self.setting.validation_share)
        return whole_pass(self.needs.arrays, Statistic(lambda draws, start: [draws], finish, list.__add__))

"""The true statistics of a network of any layers, from literal torch networks that are split as in `truth.py`."""

import math
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.truth import BATCHES, Batch, mixing_variance, split, statistics_of
from gmdist import Network
from tests.literal import ACTIVATIONS
from tests.literal_layers import Literal

_OF_THE_MIXTURE = ("cov_z2", "cov_y2", "mixing_cv2", "mmd2_mixture", "mmd2_limit")
_WITH_WEIGHTS = ("dense", "conv", "attention", "residual")
#: Of the work of a weight.
_WORK_PER_VALUE = 2


class Layered(NamedTuple):
    """The last table is a dense layer of one unit. It has the `laws`, and so has the dense layer of an ending."""

    tables: list
    laws: dict
    inputs: list

    @property
    def has_an_ending(self):
        last, activation = (each["layer"] for each in self.tables[-3:-1])
        return last == "dense" and activation in ACTIVATIONS


class _Literal(Literal):
    """It counts its work for one network, and needs no matrix for normal weights at one input."""

    work = 0

    def parameters(self, table, width, fan_in):
        self.work += width * fan_in * {"orthogonal": 6, "normal": 1}.get((self.defaults | table)["weights"], 2)
        return super().parameters(table, width, fan_in)

    def through(self, tables, h):
        for table in tables:
            if table["layer"] in ACTIVATIONS:
                # Sums that cancel exactly do not in floating point. A collapsing layer is small, but is not zero.
                peaks = h.abs().amax(tuple(range(2, h.ndim)), keepdim=True)
                z = h.masked_fill(h.abs() < 1e-13 * peaks, 0)
                h = torch.from_numpy(ACTIVATIONS[table["layer"]](z.numpy()))
                if table["layer"] in ("gelu", "silu", "softplus", "sigmoid"):  # left tails underflow, but are not zero
                    h[(h == 0) & (z < 0)] = 1e-100
            else:
                h = super().through([table], h)
            self.work += _WORK_PER_VALUE * h[0].numel()
        return h

    def dense(self, table, h):
        if (self.defaults | table)["weights"] != "normal" or h[0].numel() != h.shape[2] or table["width"] == 1:
            return super().dense(table, h)
        return super().dense(table, h.square().mean(2, keepdim=True).sqrt())  # by rotation, one input does for all


def _steps(tables):
    return [table | {"repeat": 1} for table in tables for _ in range(table.get("repeat", 1))]


def _start(case, count):
    x = torch.tensor(np.asarray(case.inputs, float))
    return x.expand(count, *x.shape)


def work(case):
    """Of one network, in about the time of one random number."""
    literal = _Literal(1, 0, case.laws)
    literal.through(case.tables, _start(case, 1))
    return literal.work


def _ending(case):
    """A chain with the same last hidden layer and readout. The layer before stands for all that is random there."""
    if not case.has_an_ending:
        return Network((1, 1), **case.laws)
    return Network((1, case.tables[-3]["width"]), activation=case.tables[-2]["layer"], **case.laws)


def _simulate(case, count, rng):
    literal, steps, h = _Literal(count, rng, case.laws), _steps(case.tables), _start(case, count)
    weights, layers, gain = np.full(count, 1 / count), [], case.laws["weight_variance"]
    columns = {"q": np.ones(count), "v": np.ones((2, count)), "z": np.ones((count, 2))}
    for index, step in enumerate(steps[:-1]):
        is_last_hidden = case.has_an_ending and index == len(steps) - 3
        if step["layer"] in _WITH_WEIGHTS:
            kept, weights = split(h[:, 0].flatten(1).square().sum(1).numpy(), weights, rng)
            h = h[kept]
        if is_last_hidden:
            before = h[:, 0, :, None].numpy()
            columns["q"] = gain * np.mean(before**2, axis=(1, 2)) + case.laws["bias_variance"]
            columns["v"] = mixing_variance(_ending(case), before, rng)
        h = literal.through([step], h)
        if is_last_hidden:
            columns["z"] = h[:, 0].numpy()
        if step["layer"] in _WITH_WEIGHTS:
            z = h[(slice(None), 0, slice(None), *(length // 2 for length in h.shape[3:]))].numpy()
            squares = (z - weights @ z.mean(axis=1)) ** 2
            layers.append([weights @ squares.mean(axis=1), weights @ (squares**2).mean(axis=1), math.nan])
    w, b = literal.parameters(steps[-1], 1, h.shape[2])
    terms = (w * h).numpy()
    columns |= {"u": gain * h[:, 0].square().mean(1).numpy(), "y": terms[:, 0] * math.sqrt(h.shape[2])}
    output = terms.sum(axis=2) + b.numpy()
    output[np.abs(output) < 1e-13 * np.abs(terms).max(axis=2)] = 0
    return Batch(weights, output, columns, np.array(layers))


@np.errstate(all="ignore")
def layered_truth(case, count, rng):
    """Each statistic at the first input, with its standard error."""
    found = statistics_of(_ending(case), [_simulate(case, count // BATCHES, rng) for _ in range(BATCHES)])
    left_out = ["layer_dead_fraction", *(() if case.has_an_ending else _OF_THE_MIXTURE)]
    return {name: each for name, each in found.items() if name not in left_out}

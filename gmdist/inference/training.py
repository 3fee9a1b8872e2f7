"""Finite networks, drawn from a Network's own laws and trained with Adam on squared error."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gmdist.errors import GmdistError, whole_number
from gmdist.inference.finite_network import FiniteNetwork, architecture_for
from gmdist.io.numbers import as_array, as_rows
from gmdist.network import Architecture, Network
from gmdist.runtime.devices import resolve_device
from gmdist.runtime.tf32 import without_tf32

#: The factor between learning rates that are tried, which a cut divides by too, and the most that are tried.
_RATE_STEP, _MOST_RATES = 3.0, 7
#: Epochs without a better validation error before the rate is cut; the third cut ends the training.
_PATIENCE, _CUTS = 4, 3
#: An error counts as better, for that purpose, when it is below this share of the least so far.
_CLEAR_GAIN = 0.998


@dataclass(frozen=True)
class TrainedNetwork:
    """What `train_network` returns.

    Attributes
    ----------
    module : torch.nn.Module
        The network, with the parameters of its best epoch.
    learning_rate : float
        The rate that the best run started with.
    epochs : int
        How many epochs it took to reach those parameters.
    validation_error : float
        Their mean squared error on the validation rows.

    Examples
    --------
    >>> import gmdist, numpy as np
    >>> x = np.random.default_rng(0).normal(size=(60, 2))
    >>> y = x[:, 0]
    >>> trained = gmdist.train_network(gmdist.Network([8]), x[:40], y[:40], x[40:], y[40:], max_epochs=3)
    >>> trained.epochs
    3
    """

    module: FiniteNetwork
    learning_rate: float
    epochs: int
    validation_error: float

    @torch.no_grad()
    def predict(self, x: Any) -> np.ndarray:
        """The network's outputs.

        Parameters
        ----------
        x : array_like
            Rows of the same shape as those in training.

        Returns
        -------
        numpy.ndarray of shape (rows, outputs)

        Examples
        --------
        >>> import gmdist
        >>> x, y = [[0.0], [1.0]], [0.0, 1.0]
        >>> gmdist.train_network(gmdist.Network([8]), x, y, x, y, max_epochs=1).predict([[0.5]]).shape
        (1, 1)
        """
        rows = torch.tensor(self.module.checked(as_rows("x", x, most_axes=4)), dtype=torch.float32)
        device = self.module.weights[0].device
        with without_tf32():
            outputs = torch.cat([self.module(part.to(device)) for part in rows.split(self.module.rows_at_once)])
        return outputs.double().cpu().numpy()


class _Data(NamedTuple):
    x: Tensor
    y: Tensor
    x_validation: Tensor
    y_validation: Tensor


def _checked_data(x: Any, y: Any, x_validation: Any, y_validation: Any, device: str) -> _Data:
    def rows(field: str, values: Any) -> Tensor:
        return torch.tensor(as_rows(field, values, most_axes=4), dtype=torch.float32, device=device)

    def targets(field: str, values: Any) -> Tensor:
        array = np.atleast_1d(as_array(field, values, "must have shape (n,) or (n, outputs)"))
        return rows(field, array.reshape(len(array), math.prod(array.shape[1:])))

    data = _Data(
        rows("x", x), targets("y", y), rows("x_validation", x_validation), targets("y_validation", y_validation)
    )
    same_lengths = len(data.x) == len(data.y) and len(data.x_validation) == len(data.y_validation)
    same_rows = data.x.shape[1:] == data.x_validation.shape[1:] and data.y.shape[1] == data.y_validation.shape[1]
    if not (same_lengths and same_rows):
        shapes = [tuple(each.shape) for each in data]
        raise GmdistError(f"y: the shapes {shapes} of {', '.join(data._fields)} do not agree")
    return data


def train_network(
    network: Network,
    x: Any,
    y: Any,
    x_validation: Any,
    y_validation: Any,
    *,
    seed: int = 0,
    max_epochs: int = 100,
    batch_size: int = 64,
    device: object = "cpu",
) -> TrainedNetwork:
    """Draw one finite network, and train it with Adam on squared error. Validation picks the rate and the epoch.

    Parameters
    ----------
    network : Network
        Every layer must have a finite width. If it has one output, it gets one for each column of `y`.
    x, x_validation : array_like
        Of shape (n, features), (n, channels, length) or (n, channels, height, width).
    y, y_validation : array_like
        Numbers, of shape (n,) or (n, outputs).
    seed : int, default 0
        It fixes the starting parameters and the order of the batches.
    max_epochs : int, default 100
        For each learning rate that is tried. A run ends sooner once its validation error has stalled three times.
    batch_size : int, default 64
    device : str, default "cpu"
        Where it is trained: "cpu", "cuda" or "auto".

    Returns
    -------
    TrainedNetwork

    Examples
    --------
    >>> import gmdist, numpy as np
    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = x[:, 0] - x[:, 1]
    >>> trained = gmdist.train_network(gmdist.Network([16]), x[:150], y[:150], x[150:], y[150:], max_epochs=10)
    >>> trained.validation_error < 0.5
    True
    """
    device = resolve_device(device)
    seed = whole_number("seed", seed, 0, 2**32 - 1)
    max_epochs = whole_number("max_epochs", max_epochs, 1, 10**6)
    batch_size = whole_number("batch_size", batch_size, 1, 10**9)
    data = _checked_data(x, y, x_validation, y_validation, device)
    architecture = architecture_for(network, data.x.shape[1:], data.y.shape[1])
    # A guess that is usually within a step or two. The search walks on while an end of it is best.
    guess = 0.03 / math.sqrt(max(each.fan_in for each in architecture.affines) * max(len(architecture.affines) - 1, 1))

    def attempt(step: int) -> TrainedNetwork:
        with without_tf32():
            return _train(architecture, data, guess * _RATE_STEP**step, seed, max_epochs, batch_size)

    best, best_step, tried = attempt(0), 0, {0}
    while len(tried) < _MOST_RATES:
        untried = [step for step in (best_step - 1, best_step + 1) if step not in tried]
        if not untried:
            break
        tried.add(untried[0])
        other = attempt(untried[0])
        if other.validation_error < best.validation_error:
            best, best_step = other, untried[0]
    if not math.isfinite(best.validation_error):
        raise GmdistError("network: its outputs overflow float32 before training; lower the depth or weight_variance")
    return best


@torch.enable_grad()
def _train(
    architecture: Architecture, data: _Data, rate: float, seed: int, max_epochs: int, batch_size: int
) -> TrainedNetwork:
    x, y, x_validation, y_validation = data
    generator = torch.Generator().manual_seed(seed)
    module = FiniteNetwork(architecture, generator).to(x.device)
    adam = torch.optim.Adam(module.parameters(), rate, fused=True)
    least, best_epoch, best_state = math.inf, 0, {}
    last_event, cuts = 0, 0  # an event is a clear gain, or a cut
    for epoch in range(max_epochs + 1):
        if epoch > 0:  # epoch 0 scores the network as it was drawn
            for batch in torch.randperm(len(x), generator=generator).to(x.device).split(batch_size):
                adam.zero_grad()
                nn.functional.mse_loss(module(x[batch]), y[batch]).backward()
                adam.step()
        with torch.no_grad():
            outputs = torch.cat([module(part) for part in x_validation.split(module.rows_at_once)])
        error = float((outputs.double() - y_validation).square().mean())
        if error < _CLEAR_GAIN * least:
            last_event = epoch
        if error < least:
            least, best_epoch = error, epoch
            best_state = {name: value.clone() for name, value in module.state_dict().items()}
        if epoch - last_event >= _PATIENCE:
            last_event, cuts = epoch, cuts + 1
            adam.param_groups[0]["lr"] /= _RATE_STEP
        if cuts == _CUTS or not math.isfinite(error):
            break
    module.load_state_dict(best_state, strict=False)
    return TrainedNetwork(module, rate, best_epoch, least)

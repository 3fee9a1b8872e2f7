"""Finite networks, drawn from a Network's own laws and trained with Adam on squared error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmdist.errors import GmdistError, whole_number
from gmdist.inference.finite_network import FiniteNetwork, architecture_for
from gmdist.inference.preprocessing import refuse_masked
from gmdist.io.numbers import as_rows
from gmdist.network import Architecture, Network
from gmdist.runtime.devices import resolve_device
from gmdist.runtime.tf32 import without_tf32

_RATE_STEP, _MOST_RATES = 3.0, 7
#: Epochs without a better validation error before the rate is cut; the third cut ends the training.
_PATIENCE, _CUTS = 4, 3


@dataclass(frozen=True)
class TrainedNetwork:
    module: FiniteNetwork
    learning_rate: float
    epochs: int
    validation_error: float

    @torch.no_grad()
    def predict(self, x: Any) -> np.ndarray:
        """Outputs over (row, output)."""
        refuse_masked(x=x)
        rows = torch.tensor(self.module.checked(as_rows("x", x, most_axes=4)), dtype=torch.float32).split(
            self.module.rows_at_once
        )
        with without_tf32():
            outputs = torch.cat([self.module(part.to(self.module.weights[0].device)) for part in rows])
        return outputs.double().cpu().numpy()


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
    """Targets are numbers, of shape (n,) or (n, outputs). Validation error picks the rate and the epoch."""
    refuse_masked(x=x, y=y, x_validation=x_validation, y_validation=y_validation)
    device, seed = resolve_device(device), whole_number("seed", seed, 0, 2**32 - 1)
    max_epochs, batch_size = (
        whole_number("max_epochs", max_epochs, 1, 10**6),
        whole_number("batch_size", batch_size, 1, 10**9),
    )
    given = {
        "x": x,
        "y": np.reshape(y, (len(y), -1)),
        "x_validation": x_validation,
        "y_validation": np.reshape(y_validation, (len(y_validation), -1)),
    }
    data = [
        torch.tensor(as_rows(name, values, most_axes=4), dtype=torch.float32, device=device)
        for name, values in given.items()
    ]
    if [each.shape for each in data[1:3]] != [(len(data[0]), data[3].shape[1]), (len(data[3]), *data[0].shape[1:])]:
        raise GmdistError(f"y: the shapes {[tuple(each.shape) for each in data]} of {', '.join(given)} do not agree")
    architecture = architecture_for(network, data[0].shape[1:], data[1].shape[1])
    # A guess that is usually within a step or two. The search walks on while an end of it is best.
    guess = 0.03 / math.sqrt(max(each.fan_in for each in architecture.affines) * max(len(architecture.affines) - 1, 1))

    def attempt(step: int) -> TrainedNetwork:
        with without_tf32():
            return _train(architecture, data, guess * _RATE_STEP**step, seed, max_epochs, batch_size)

    best, at, tried = attempt(0), 0, {0}
    while len(tried) < _MOST_RATES and (steps := [step for step in (at - 1, at + 1) if step not in tried]):
        tried.add(steps[0])
        if (other := attempt(steps[0])).validation_error < best.validation_error:
            best, at = other, steps[0]
    if not math.isfinite(best.validation_error):
        raise GmdistError("network: its outputs overflow float32 before training; lower the depth or weight_variance")
    return best


@torch.enable_grad()
def _train(
    architecture: Architecture, data: list[Tensor], rate: float, seed: int, max_epochs: int, batch_size: int
) -> TrainedNetwork:
    x, y, x_validation, y_validation = data
    generator = torch.Generator().manual_seed(seed)
    module = FiniteNetwork(architecture, generator).to(x.device)
    adam = torch.optim.Adam(module.parameters(), rate, fused=True)
    least, best_epoch, best_state, last_event, cuts = math.inf, 0, {}, 0, 0
    for epoch in range(max_epochs + 1):
        for batch in torch.randperm(len(x), generator=generator).to(x.device).split(batch_size) if epoch else ():
            adam.zero_grad()
            nn.functional.mse_loss(module(x[batch]), y[batch]).backward()
            adam.step()
        with torch.no_grad():
            outputs = torch.cat([module(part) for part in x_validation.split(module.rows_at_once)])
        error = float((outputs.double() - y_validation).square().mean())
        if error < least:
            last_event = epoch if error < 0.998 * least else last_event
            least, best_epoch, best_state = (
                error,
                epoch,
                {name: value.clone() for name, value in module.state_dict().items()},
            )
        if epoch - last_event >= _PATIENCE:
            last_event, cuts = epoch, cuts + 1
            adam.param_groups[0]["lr"] /= _RATE_STEP
        if cuts == _CUTS or not math.isfinite(error):
            break
    module.load_state_dict(best_state, strict=False)
    return TrainedNetwork(module, rate, best_epoch, least)

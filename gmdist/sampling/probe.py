"""An unbiased estimate of E[φ(z)² | h] from the units of the last hidden layer, with its error."""

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Layer, Network
from gmdist.network.laws import law
from gmdist.sampling.backends import Backend
from gmdist.theory.mixing import power_curve


class Probe:
    """It averages φ(z)² − slope · (z² − q). Two things cut the noise: z and −z are equally likely, and E z² = q."""

    def __init__(self, network: Network, layer: Layer, norm: Tensor, backend: Backend) -> None:
        self._activation, self._backend = network.nonlinearity, backend
        self._q = layer.weight_variance * norm + layer.bias_variance
        # Under a heavy law, z² would add its tail to a bounded φ².
        heavy = max(network.weight_law.cumulant, network.bias_law.cumulant) > 0
        self._slope = None
        if self._activation.sides is None and (self._activation.growth or not heavy):
            slope = power_curve(self._activation, law("normal"), 0.0).rough_slope(self._q.cpu().numpy())
            self._slope = torch.from_numpy(slope).to(norm.device)
        # The size of the terms, whose squares must stay in range.
        least = 1e-290 if self._activation.is_zero(np.zeros(1))[0] and self._activation.sides is None else 1
        self._unit = self._q.clamp(least, None if self._activation.growth else 1)
        self._sum, self._square, self._count = torch.zeros_like(norm), torch.zeros_like(norm), 0

    def add(self, z: Tensor, h: Tensor) -> None:
        terms = h * h
        if not self._activation.odd:
            mirrored = self._activation.function(-z)
            terms.addcmul_(mirrored, mirrored).mul_(0.5)
        if self._slope is not None:
            terms.addcmul_(z * self._slope.to(z.dtype), z, value=-1)
        self._sum += terms.sum(0)
        if z.dtype == torch.float64:
            self._square += self._backend.squared_norms(terms.div_(self._unit))
        else:
            self._square += self._backend.squared_norms(terms) / self._unit / self._unit
        self._count += len(z)

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self._sum / self._count
        variance = (self._square / self._count - (mean / self._unit) ** 2).clamp_(min=0) / (self._count - 1)
        value = mean if self._slope is None else torch.addcmul(mean, self._slope.double(), self._q).clamp_(min=0)
        return value.cpu().numpy(), (variance.sqrt_() * self._unit).cpu().numpy()

"""An unbiased estimate of E[φ(z)² | h] from the units of the last hidden layer, with its error."""

import numpy as np
import torch
from torch import Tensor

from gmdist.network import Layer, Network
from gmdist.network.laws import law
from gmdist.theory.mixing import power_curve


class Probe:
    """Two things cut the noise: z and −z are equally likely, and z² has a known mean q."""

    def __init__(self, network: Network, layer: Layer, norm: Tensor) -> None:
        self._activation = activation = network.nonlinearity
        q = (layer.weight_variance * norm + layer.bias_variance).cpu().numpy()
        heavy = max(network.weight_law.cumulant, network.bias_law.cumulant) > 0
        if activation.sides is None:
            gaussian, slope = power_curve(activation, law("normal"), 0.0)(q)
            slope *= bool(activation.growth or not heavy)  # z² would add its tail to a bounded φ²
        else:
            gaussian, slope = np.ones_like(q), np.zeros_like(q)
        self._unit = gaussian
        # Terms are in units of the Gaussian value, and centred on it, so that float32 is enough.
        self._factors = torch.from_numpy(np.stack([_ratio(1, gaussian), _ratio(slope, q), slope * (q > 0) - 1]))
        self._factors = self._factors.to(norm.device)
        self._sums = torch.zeros(2, *norm.shape, dtype=torch.float64, device=norm.device)
        self._count = 0

    def add(self, z: Tensor, h: Tensor) -> None:
        scale, control, offset = self._factors.to(z.dtype)
        terms = h * h
        if not self._activation.odd:
            mirrored = self._activation.function(-z)
            terms, scale = terms.addcmul_(mirrored, mirrored), scale / 2
        terms = terms.mul_(scale).addcmul_(z * z, control, value=-1).add_(offset)
        self._sums[0] += terms.sum(0)
        self._sums[1] += terms.square_().sum(0)
        self._count += len(z)

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        mean, square = self._sums.cpu().numpy() / self._count
        error = np.sqrt(np.maximum(square - mean**2, 0) / (self._count - 1))
        return self._unit * np.maximum(1 + mean, 0), self._unit * error


def _ratio(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(bottom), where=bottom > 1e-300)

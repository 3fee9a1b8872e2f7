"""The mixing variance V at several inputs: the outputs' covariance if the last hidden layer were infinitely wide."""

import numpy as np
import torch

from gmdist.network import Ending
from gmdist.runtime.threads import one_torch_thread
from gmdist.theory.kernels.correlation import mean_square
from gmdist.theory.kernels.duals import correlation_after


def mixing_covariances(ending: Ending, preactivation_kernels: np.ndarray) -> np.ndarray:
    """σw² E φ(u)φ(v), with no bias, over (network, input, input). The pre-activations must be Gaussian in the limit."""
    variances = np.maximum(np.einsum("nii->ni", preactivation_kernels), 0)
    inverse_stds = np.divide(1, np.sqrt(variances), out=np.zeros_like(variances), where=variances > 0)
    correlations = np.clip(preactivation_kernels * inverse_stds[:, :, None] * inverse_stds[:, None], -1, 1)
    np.einsum("nii->ni", correlations)[:] = 1
    with one_torch_thread():
        q = torch.from_numpy(variances)
        after = correlation_after(ending.activation, torch.from_numpy(correlations), q[:, :, None], q[:, None]).numpy()
        sizes = np.sqrt(ending.readout.laws.weight_variance * mean_square(ending.activation, variances))
    return np.asarray(after * sizes[:, :, None] * sizes[:, None])

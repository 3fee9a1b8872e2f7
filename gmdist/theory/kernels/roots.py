"""An activation on infinitely wide Gaussian layers that each have a covariance of their own, as after a bottleneck."""

import torch
from torch import Tensor

from gmdist.network import Activation
from gmdist.theory.kernels import cpu_loops
from gmdist.theory.kernels.correlation import mean_square
from gmdist.theory.kernels.duals import correlation_after


def root_after(activation: Activation, root: Tensor) -> Tensor:
    """Given F with F Fᵀ = Cov z, an F′ with F′F′ᵀ = E φ(z) φ(z)ᵀ. Both are over (network, input, any)."""
    variances = root.square().sum(2)
    powers = torch.from_numpy(mean_square(activation, variances.numpy().ravel())).view_as(variances)
    if root.shape[1] == 1:
        return powers.sqrt()[..., None]
    directions = (root / variances.sqrt()[..., None]).nan_to_num(0, 0, 0)
    cosines = (directions @ directions.mT).clamp(-1, 1)
    cosines = torch.where(cosines.abs() > 1 - cpu_loops.SAME, cosines.sign(), cosines)
    correlations = correlation_after(activation, cosines, variances[:, :, None], variances[:, None]).nan_to_num(0, 0, 0)
    correlations.diagonal(dim1=1, dim2=2).fill_(1)
    values, vectors = torch.linalg.eigh(correlations)  # which, unlike Cholesky, takes a singular matrix
    return powers.sqrt()[..., None] * vectors * values.clamp(min=0).sqrt()[:, None]

"""The distribution of randomly initialised neural networks, and its distance from the wide limits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gmdist.errors import GmdistError as GmdistError
    from gmdist.inference.estimators import NNGPClassifier as NNGPClassifier
    from gmdist.inference.estimators import NNGPRegressor as NNGPRegressor
    from gmdist.inference.training import train_network as train_network
    from gmdist.io.datasets import load_dataset as load_dataset
    from gmdist.network import Network as Network
    from gmdist.sampling.api import sample as sample
    from gmdist.sampling.modules import sample_module as sample_module
    from gmdist.stats.mmd import mmd_to_gaussian as mmd_to_gaussian
    from gmdist.stats.rates import fit_rate as fit_rate
    from gmdist.stats.rates import width_needed as width_needed
    from gmdist.stats.two_sample import mmd as mmd
    from gmdist.summary.api import limit_mixture as limit_mixture
    from gmdist.summary.api import summarize as summarize
    from gmdist.sweep.api import run as run
    from gmdist.sweep.paired import paired_difference as paired_difference
    from gmdist.theory.nngp import nngp_kernel as nngp_kernel

__version__ = "0.3.0"

# Loaded on first use, so that `import gmdist` costs nothing.
_HOMES = {
    "GmdistError": "errors",
    "Network": "network",
    "sample": "sampling.api",
    "mmd_to_gaussian": "stats.mmd",
    "fit_rate": "stats.rates",
    "width_needed": "stats.rates",
    "limit_mixture": "summary.api",
    "summarize": "summary.api",
    "nngp_kernel": "theory.nngp",
    "NNGPRegressor": "inference.estimators",
    "NNGPClassifier": "inference.estimators",
    "train_network": "inference.training",
    "load_dataset": "io.datasets",
    "mmd": "stats.two_sample",
    "sample_module": "sampling.modules",
    "run": "sweep.api",
    "paired_difference": "sweep.paired",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gmdist' has no attribute {name!r}")
    return getattr(import_module(f"gmdist.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

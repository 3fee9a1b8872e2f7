"""The one place where a method is chosen. The choice decides a network's random numbers, as `identity.py` does."""

from functools import lru_cache

from gmdist.errors import GmdistError
from gmdist.sampling.ensemble import Ensemble
from gmdist.sampling.methods.base import Method
from gmdist.sampling.methods.chain.method import ChainMethod
from gmdist.sampling.methods.general.method import GeneralMethod
from gmdist.sampling.methods.gradients.method import GradientMethod


@lru_cache(maxsize=64)
def method_for(ensemble: Ensemble) -> Method:
    """Raises GmdistError if the ensemble cannot be drawn, or not in bounded memory."""
    if ensemble.network.has_infinite_layers and not ensemble.architecture.has_a_finite_hidden_layer:
        raise GmdistError("width: an infinite network cannot be sampled; give a finite width or widths")
    if ensemble.keeps_gradients:  # a chain's fast paths never hold the layers that a backward pass needs
        return GradientMethod(ensemble)
    return ChainMethod(ensemble) if ensemble.is_a_finite_chain else GeneralMethod(ensemble)

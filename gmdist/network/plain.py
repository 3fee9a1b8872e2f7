"""A plain network: one affine map and one activation, over and over. Its layers all have the same mean field."""

from typing import NamedTuple

from gmdist.errors import GmdistError
from gmdist.network.activation_record import Activation
from gmdist.network.layers.base import Layer
from gmdist.network.layers.conv import Conv
from gmdist.network.layers.dense import Dense
from gmdist.network.network import Network
from gmdist.network.parameters import ParameterLaws

_FIX = "nngp_kernel with by_layer=True follows other networks through their layers"


class Plain(NamedTuple):
    activation: Activation
    laws: ParameterLaws
    pads_with_zeros: bool = False


def as_plain(network: Network) -> Plain:
    """Raises GmdistError, naming the first layer that breaks the pattern."""
    chain = network.chain
    plain = Plain(chain.nonlinearity, chain.laws) if chain else _of_layers(network.layers)
    activation, laws = plain.activation, plain.laws
    # Moments of order 2 · growth are needed, and their quadrature needs some to spare.
    if laws.limit_bias_variance and not activation.homogeneous and laws.bias_law.tail_index < 3 * activation.growth:
        raise GmdistError(
            f"biases: {laws.biases} has too heavy tails for the mean field of {activation.name}; "
            f"use {3 * activation.growth} degrees of freedom or more"
        )
    return plain


def _of_layers(layers: tuple[Layer, ...]) -> Plain:
    last_activation = max((place for place, layer in enumerate(layers) if layer.kind == "activation"), default=0)
    maps: list[Dense | Conv] = []
    activations: list[Activation] = []
    for place, layer in enumerate(layers):
        is_in_the_readout = place > last_activation and layer.kind in ("avg_pool", "global_avg_pool")
        if layer.kind == "flatten" or is_in_the_readout:
            continue
        if isinstance(layer, Dense | Conv):
            maps.append(layer)
        elif layer.kind == "activation" and layer.first_activation:
            activations.append(layer.first_activation)
        else:
            raise GmdistError(f"layers[{place}]: the mean field is not known with {layer.kind} there; {_FIX}")
        ends_the_readout = place > last_activation > 0
        if len(maps) - len(activations) not in (0, 1) and not ends_the_readout:
            raise GmdistError(
                f"layers[{place}]: the mean field needs maps and activations in turn, a map first; {_FIX}"
            )
        if activations and activations[-1] != activations[0]:
            names = f"{activations[0].name} and {activations[-1].name}"
            raise GmdistError(f"layers[{place}]: the mean field needs one activation, not {names}; {_FIX}")
        if _in_the_limit(maps[-1].laws) != _in_the_limit(maps[0].laws):
            raise GmdistError(f"layers[{place}]: the mean field needs the first layer's variances and biases; {_FIX}")
    if not activations:
        raise GmdistError('layers: the mean field needs an activation; write "linear" for none')
    convs = [each for each in maps if isinstance(each, Conv)]
    pads_with_zeros = any(each.padding in ("same", "centred") and each.size > 1 for each in convs)
    return Plain(activations[0], maps[0].laws, pads_with_zeros)


def _in_the_limit(laws: ParameterLaws) -> tuple[float, float, str | None]:
    """All that matters after an infinitely wide layer, where a sum is Gaussian whatever the weights' law."""
    return laws.weight_variance, laws.limit_bias_variance, laws.biases if laws.limit_bias_variance else None

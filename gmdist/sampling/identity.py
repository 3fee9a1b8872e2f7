"""What names a draw: the seed, the network's canonical form, the inputs and the stream version.

A seed keeps its draws across releases, and tests/test_golden.py holds that. So nothing here may follow the way
that `Network` happens to be written. `blocks.py` is under the same rule.
"""

import hashlib
import json
from typing import Any

from gmdist.network import Network
from gmdist.network.inputs import Inputs

#: Raise this, and say so in the changelog, with any change that gives a seed other draws.
STREAM_VERSION = 1


def canonical_form(network: Network) -> dict[str, Any]:
    """The network as plain JSON, with every default resolved. `Network(**form)` rebuilds it.

    A new field may appear here only when it is set to something that could not be said before.
    """
    return {
        "widths": list(network.widths),
        "activation": str(network.activation),
        "weights": network.weights,
        "biases": network.biases,
        "weight_variance": network.weight_variance,
        "bias_variance": network.bias_variance,
        "bias_scaling": network.bias_scaling,
    }


def stream_key(network: Network, inputs: Inputs, seed: int) -> int:
    """64 bits that key every random stream of these draws."""
    # The first version has BLAKE2's default salt, which is zero.
    digest = hashlib.blake2b(digest_size=8, salt=(STREAM_VERSION - 1).to_bytes(16, "little"))
    digest.update(json.dumps([seed, canonical_form(network), inputs.features], sort_keys=True).encode())
    digest.update(b"" if inputs.rows is None else inputs.rows.astype("<f8").tobytes())
    return int.from_bytes(digest.digest(), "little")

"""What names a draw: the seed, the network's canonical form and the inputs.

A seed keeps its draws across releases, and tests/test_golden.py holds that. So nothing here may follow the way
that `Network` happens to be written. `blocks.py` is under the same rule.
"""

import hashlib
import json
from typing import Any

from gmdist.network import Network
from gmdist.network.inputs import Inputs

#: Raise this, and say so in the changelog, with any change that gives a seed other draws. Stores record it.
#: It is no part of the key, so that the draws which a change leaves alone stay as they were.
#: Version 2 keeps equal inputs equal, and gives close ones float64. A card draws by index, in float64.
STREAM_VERSION = 2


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
    digest = hashlib.blake2b(digest_size=8)
    digest.update(json.dumps([seed, canonical_form(network), inputs.features], sort_keys=True).encode())
    digest.update(b"" if inputs.rows is None else inputs.rows.astype("<f8").tobytes())
    return int.from_bytes(digest.digest(), "little")

"""What a random network is. Importing this loads neither torch nor SciPy, so a spec is checked at once."""

from gmdist.network.activations import Activation
from gmdist.network.laws import Law
from gmdist.network.network import Layer, Network

__all__ = ["Activation", "Law", "Layer", "Network"]

"""What a random network is. Importing this loads neither torch nor SciPy, so a spec is checked at once."""

from gmdist.network.activations import Activation
from gmdist.network.architecture import Architecture, Ending
from gmdist.network.chain import Chain
from gmdist.network.laws import Law
from gmdist.network.layers.base import Shape
from gmdist.network.network import Network
from gmdist.network.parameters import Affine

__all__ = ["Activation", "Affine", "Architecture", "Chain", "Ending", "Law", "Network", "Shape"]

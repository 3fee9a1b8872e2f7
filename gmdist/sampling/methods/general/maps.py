"""How the general method applies an affine map. Its cost and its forward pass both follow this."""

import math

from gmdist.network import Affine
from gmdist.sampling.methods import work

#: A layer is held whole, for all inputs. Sixteen networks of this many float64 values are 512 MB.
MAX_VALUES_HELD = 2**22


def goes_by_factor(affine: Affine, inputs: int) -> bool:
    """Whether a map is applied to a thin factor of its columns, which are its positions at every input.

    That is exact for a law that rotations leave alone. Otherwise each weight is made in a register and used at once.
    """
    columns, law = inputs * affine.uses, affine.laws.weight_law
    if math.inf in (affine.fan_in, affine.width):
        return True
    if not law.independent:
        return 2 * columns < min(affine.fan_in, affine.width)
    # At several positions the windows must be copied out for the factor, so it has to save much more.
    is_worth_copying = affine.uses == 1 or (8 * columns < affine.width and columns * affine.fan_in <= MAX_VALUES_HELD)
    return law.rotation_invariant and is_worth_copying and work.factor_pays(affine, columns)

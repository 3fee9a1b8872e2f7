"""What drawing takes, in time and memory. These size tasks and chunks, and tell a sweep which cells suit a GPU.

Tuning them changes no draw of either device. It may change which of the two draws a cell.
"""

from gmdist.sampling.blocks import block_size, card_block_size, units_held, work_per_network
from gmdist.sampling.ensemble import Ensemble

SECONDS_PER_WORK = 1e-9
#: A layer's input, its pre-activations and their float64 factor exist together.
_BYTES_PER_UNIT = 32

# No GPU has been measured. These assume a data-centre card of about 1e13 integer operations, 1e13 float64 operations
# and 1.5e12 bytes a second, such as an A100, at under half of each peak.
#: In cores, where each weight is made in a register: 6e11 uniform weights a second, of about 7 operations each.
_GPU_CORES_BY_WEIGHTS = 100
#: In cores, for normal and orthogonal weights, whose time goes to small float64 factors and to memory.
_GPU_CORES_BY_FACTORS = 20
#: Each unit's value, at each input, crosses the card's memory several times: about 100 bytes in all.
_GPU_SECONDS_PER_UNIT = 1.5e-10
#: A network's results at one input are copied to the host, and finished there on one core.
_HOST_SECONDS_PER_RESULT = 5e-8
#: The launches and waits of one layer of one block.
_GPU_SECONDS_PER_LAYER = 5e-4
#: The share of the work that is left where the CPU's kernel skips the weights of silent units. A GPU makes them all.
_SHARE_WITHOUT_SILENT_UNITS = 0.35


def seconds_per_network(ensemble: Ensemble) -> float:
    """A rough cost on one core."""
    return work_per_network(ensemble) * SECONDS_PER_WORK


def gpu_seconds_per_network(ensemble: Ensemble) -> float:
    """A cautious estimate on one GPU, once it has started."""
    network, inputs, on_core = ensemble.network, ensemble.inputs.count, seconds_per_network(ensemble)
    if ensemble.norm_only:  # it is drawn on the host anyway
        return on_core
    if network.nonlinearity.one_sided and ensemble.fuses_whole:
        on_core /= _SHARE_WITHOUT_SILENT_UNITS
    cores = _GPU_CORES_BY_FACTORS if network.weight_law.rotation_invariant else _GPU_CORES_BY_WEIGHTS
    memory = _GPU_SECONDS_PER_UNIT * inputs * sum(layer.width for layer in ensemble.layers)
    launches = _GPU_SECONDS_PER_LAYER * len(ensemble.layers) / card_block_size(ensemble)
    return on_core / cores + memory + launches + _HOST_SECONDS_PER_RESULT * inputs


def bytes_per_block(ensemble: Ensemble) -> int:
    """Roughly what a block holds on the CPU, beside its results."""
    units = 1 if ensemble.norm_only or ensemble.runs_whole("cpu") else units_held(ensemble)
    return _BYTES_PER_UNIT * units * ensemble.inputs.count * block_size(ensemble, "cpu")

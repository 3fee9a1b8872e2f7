"""What drawing takes, in time and memory. These size tasks and chunks, and tell a sweep which cells suit a GPU.

Tuning them changes no draw of either device. It may change which of the two draws a cell.
"""

from gmdist.sampling.methods.base import Method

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


def seconds_per_network(method: Method) -> float:
    """A rough cost on one core."""
    load = method.workload()
    return (load.work + load.kernel_work) * SECONDS_PER_WORK


def gpu_seconds_per_network(method: Method) -> float:
    """A cautious estimate on one GPU, once it has started."""
    load = method.workload()
    if load.host_only:
        return seconds_per_network(method)
    cores = _GPU_CORES_BY_WEIGHTS if load.is_by_weights else _GPU_CORES_BY_FACTORS
    memory = _GPU_SECONDS_PER_UNIT * load.values
    launches = _GPU_SECONDS_PER_LAYER * load.affine_maps / method.card_blocks().size
    # A kernel comes from a factor there, and each entry crosses to the host, so it is counted at a core's pace.
    memory += load.kernel_work * SECONDS_PER_WORK
    return load.gpu_work * SECONDS_PER_WORK / cores + memory + launches + _HOST_SECONDS_PER_RESULT * load.outputs


def bytes_per_block(method: Method) -> float:
    """Roughly what a block holds on the CPU, beside its results."""
    return _BYTES_PER_UNIT * method.workload().values_held * method.blocks("cpu").size

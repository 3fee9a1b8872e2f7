"""What drawing takes, in time and memory. These only size tasks and chunks, so tuning them changes no draw."""

from gmdist.sampling.blocks import block_size, units_held, work_per_network
from gmdist.sampling.ensemble import Ensemble

SECONDS_PER_WORK = 1e-9
#: A layer's input, its pre-activations and their float64 factor exist together.
_BYTES_PER_UNIT = 32


def seconds_per_network(ensemble: Ensemble) -> float:
    """A rough cost on one core."""
    return work_per_network(ensemble) * SECONDS_PER_WORK


def bytes_per_block(ensemble: Ensemble) -> int:
    """Roughly what a block holds on the CPU, beside its results."""
    units = 1 if ensemble.norm_only or ensemble.runs_whole("cpu") else units_held(ensemble)
    return _BYTES_PER_UNIT * units * ensemble.inputs.count * block_size(ensemble, "cpu")

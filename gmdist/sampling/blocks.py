"""Two choices that decide which random numbers a network gets: the size of its block, and a Gaussian layer's method.

Both follow a count of work whose unit is roughly a nanosecond. Its constants belong to the stream version
(`identity.py`), since changing one changes draws. To make an estimate of time more accurate, change `cost.py`.
On a CUDA card a draw depends on its index alone, so there a block is only a unit of memory.
"""

from gmdist.network import Layer
from gmdist.sampling.ensemble import Ensemble

#: Each divides the next, so that round counts waste nothing. The last is for other devices than the CPU.
BLOCK_SIZES = (16, 80, 400, 2000, 10_000, 50_000)

_WORK_PER_WEIGHT = {"uniform": 0.17, "rademacher": 0.1, "laplace": 0.8, "truncated_normal": 1.6, "student_t": 2.2}
_WORK_PER_NORMAL = 1.1
_WORK_PER_PRODUCT = 0.04
_WORK_PER_NORM = 60
#: The most float64 values in one tensor on a card, which is 512 MB, and the most networks. Neither changes a draw.
_CARD_VALUES, _CARD_NETWORKS = 2**26, 2**20


def block_size(ensemble: Ensemble, device: str) -> int:
    """Draws are wasted unless a range starts and ends at multiples of this. A card draws any range exactly."""
    if ensemble.norm_only:  # the CPU draws it, whatever the device
        return fixed_block_size(ensemble, "cpu")
    return 1 if device.startswith("cuda") else fixed_block_size(ensemble, device)


def card_block_size(ensemble: Ensemble) -> int:
    """The most networks that a card draws at once. Fewer leave part of it idle, and change no draw."""
    inputs, tile = ensemble.inputs.count, ensemble.tile
    units = max(units_held(ensemble), min(ensemble.probe_units, tile))
    if not ensemble.network.weight_law.rotation_invariant:  # every tile of the output reads the whole input
        units = max([units, *(layer.fan_in for layer in ensemble.layers if layer.width > tile)])
    elif inputs > 1:  # the triangular factor so far lies on top of a tile
        units += min(inputs, max(layer.fan_in for layer in ensemble.layers))
    kept = len(ensemble.variables) + ensemble.by_layer * ensemble.network.depth
    return max(1, min(_CARD_NETWORKS, _CARD_VALUES // (inputs * max(units, kept))))


def fixed_block_size(ensemble: Ensemble, device: str) -> int:
    """How many networks are always drawn together, where a draw depends on its block."""
    layers, tile = ensemble.layers, ensemble.tile
    in_cache = ensemble.norm_only or ensemble.runs_whole(device)
    if not in_cache and any(layer.fan_in > tile and layer.width > tile for layer in layers):
        return BLOCK_SIZES[0]
    if device == "cpu":
        most_networks, most_values = 10_000, 2**19
        most_work = (4e6 if in_cache else 1e7) + 5e5 * len(layers)
    else:
        most_networks, most_values, most_work = BLOCK_SIZES[-1], 2**26, 2e10
    values = ensemble.inputs.count * (1 if in_cache else units_held(ensemble))
    fitting = min(most_networks, most_values / values, most_work / work_per_network(ensemble))
    return max(size for size in BLOCK_SIZES if size <= max(fitting, BLOCK_SIZES[0]))


def units_held(ensemble: Ensemble) -> int:
    """The most units of one network that the layer-by-layer path holds at once."""
    return max(
        layer.fan_in if ensemble.holds_whole(layer) else min(ensemble.tile, layer.fan_in) for layer in ensemble.layers
    )


def factors_first(ensemble: Ensemble, layer: Layer) -> bool:
    """Whether a Gaussian layer goes through a thin factor of its input, and not weight by weight."""
    m = ensemble.inputs.count
    saved = (layer.fan_in - m) * layer.width * (_WORK_PER_NORMAL + _WORK_PER_PRODUCT * m)
    too_wide_to_hold = layer.fan_in > ensemble.tile and layer.width > ensemble.tile
    return too_wide_to_hold or saved > _work_of_factor(layer.fan_in, m)


def _work_of_factor(rows: int, m: int) -> float:
    return 0 if m == 1 else rows * m * (1 + 0.1 * min(m, rows))


def work_per_network(ensemble: Ensemble) -> float:
    network, m = ensemble.network, ensemble.inputs.count
    if ensemble.norm_only:
        return _WORK_PER_NORM * len(ensemble.layers)
    per_weight = _WORK_PER_WEIGHT.get(network.weight_law.family, _WORK_PER_NORMAL) + _WORK_PER_PRODUCT * (m - 1)
    if network.nonlinearity.one_sided and ensemble.fuses_whole:  # most weights are never made
        per_weight *= 0.35
    per_unit = (0.3 if network.nonlinearity.sides else 1.0) + (0 if ensemble.fuses_whole else m)
    total = 0.0
    for layer in ensemble.layers:
        rows = layer.fan_in
        if not network.weight_law.independent:
            rows = min(rows, m)
            total += 2 * _work_of_factor(max(layer.fan_in, layer.width), m) + 2 * rows * layer.fan_in
        elif network.weight_law.rotation_invariant and factors_first(ensemble, layer):
            rows = min(rows, m)
            total += _work_of_factor(layer.fan_in, m)
        total += 6 * m + layer.width * (per_unit + rows * per_weight)
    return total

"""Two choices that decide which random numbers a chain gets: the size of its block, and a Gaussian layer's method.

Both follow the count of work in `methods/work.py`, so the constants here belong to the stream version too.
On a CUDA card a draw depends on its index alone, so there a block is only a unit of memory.
"""

from gmdist.network import Affine
from gmdist.sampling.methods import work
from gmdist.sampling.methods.chain.plan import ChainPlan
from gmdist.sampling.methods.work import BLOCK_SIZES
from gmdist.sampling.observables import kept_sizes

_WORK_PER_NORM = 60
#: The share of the weights' work that is left when those of silent units are never made.
WITHOUT_SILENT_UNITS = 0.35
#: The most float64 values in one tensor on a card, which is 512 MB, and the most networks. Neither changes a draw.
_CARD_VALUES, _CARD_NETWORKS = 2**26, 2**20


def card_block_size(plan: ChainPlan) -> int:
    """The most networks that a card draws at once. Fewer leave part of it idle, and change no draw."""
    inputs, tile = plan.inputs.count, plan.tile
    units = max(units_held(plan), min(plan.probe_units, tile))
    if not plan.chain.weight_law.rotation_invariant:  # every tile of the output reads the whole input
        units = max([units, *(layer.fan_in for layer in plan.layers if layer.width > tile)])
    elif inputs > 1:  # the triangular factor so far lies on top of a tile
        units += min(inputs, max(layer.fan_in for layer in plan.layers))
    kept = len(kept_sizes(plan.ensemble)) + plan.chain.outputs - 1
    if plan.ensemble.by_layer:
        kept += plan.chain.depth
    kept += inputs * len(plan.ensemble.kernel_steps)
    return max(1, min(_CARD_NETWORKS, _CARD_VALUES // (inputs * max(units, kept))))


def fixed_block_size(plan: ChainPlan, device: str) -> int:
    """How many networks are always drawn together, where a draw depends on its block."""
    layers, tile = plan.layers, plan.tile
    in_cache = plan.norm_only or plan.runs_whole(device)
    if not in_cache and any(layer.fan_in > tile and layer.width > tile for layer in layers):
        return BLOCK_SIZES[0]
    if device == "cpu":
        most_networks, most_values = 10_000, 2**19
        most_work = (4e6 if in_cache else 1e7) + 5e5 * len(layers)
    else:
        most_networks, most_values, most_work = BLOCK_SIZES[-1], 2**26, 2e10
    values = plan.inputs.count * (plan.chain.outputs if in_cache else units_held(plan))
    fitting = min(most_networks, most_values / values, most_work / work_per_network(plan))
    return work.block_size_within(min(fitting, work.most_networks_with_kernels(plan.ensemble)))


def units_held(plan: ChainPlan) -> int:
    """The most units of one network that the layer-by-layer path holds at once."""
    held = (layer.fan_in if plan.holds_whole(layer) else min(plan.tile, layer.fan_in) for layer in plan.layers)
    return max(*held, plan.chain.outputs)


def factors_first(plan: ChainPlan, layer: Affine) -> bool:
    """Whether a Gaussian layer goes through a thin factor of its input, and not weight by weight."""
    too_wide_to_hold = layer.fan_in > plan.tile and layer.width > plan.tile
    return too_wide_to_hold or work.factor_pays(layer, plan.inputs.count)


def skips_silent_units(plan: ChainPlan) -> bool:
    return plan.chain.nonlinearity.one_sided and plan.fuses_whole


def work_per_network(plan: ChainPlan) -> float:
    chain, m = plan.chain, plan.inputs.count
    if plan.norm_only:
        return _WORK_PER_NORM * len(plan.layers) + 5 * (chain.outputs - 1)
    per_weight = work.per_weight(chain.weight_law) + work.PER_PRODUCT * (m - 1)
    if skips_silent_units(plan):
        per_weight *= WITHOUT_SILENT_UNITS
    per_unit = (0.3 if chain.nonlinearity.sides else 1.0) + (0 if plan.fuses_whole else m)
    total = 0.0
    for layer in plan.layers:
        rows = layer.fan_in
        if not chain.weight_law.independent:
            rows = min(rows, m)
            total += 2 * work.of_factor(max(layer.fan_in, layer.width), m) + 2 * rows * layer.fan_in
        elif chain.weight_law.rotation_invariant and factors_first(plan, layer):
            rows = min(rows, m)
            total += work.of_factor(layer.fan_in, m)
        total += 6 * m + layer.width * (per_unit + rows * per_weight)
    return total

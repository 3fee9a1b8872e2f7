"""What theory says that a statistic tends to along an axis, from the network that a Dataset describes."""

from enum import Enum, auto
from typing import Any

import xarray as xr

from gmdist.io.attributes import table_in

#: These compare the output with a Gaussian.
_OF_THE_OUTPUT = (
    *("mmd2", "kolmogorov", "wasserstein", "excess_kurtosis"),
    *("mmd2_joint", "kolmogorov_nngp", "wasserstein_nngp", "tv_nngp"),
)
#: These compare it with the limit mixture.
_TO_THE_MIXTURE = ("mmd2_mixture", "mmd2_joint_mixture")
#: These measure the limit mixture, which the layers before the last hidden one make.
_OF_THE_MIXTURE = ("mmd2_limit", "mixing_cv2", "cov_y2", "cov_z2")


class Trend(Enum):
    ZERO = auto()
    #: `mmd2` tends to `mmd2_limit`.
    MIXTURE = auto()
    #: Something that the axis leaves as it is keeps the statistic from zero, as a rule.
    PLATEAU = auto()
    UNKNOWN = auto()


def trend_along(stats: xr.Dataset, name: str, along: str) -> Trend:
    if "spec" in stats.attrs:
        return _trend(table_in(stats.attrs, "spec"), name, along)
    # Summaries joined by hand keep the first one's network. A width that is not on the axis did not grow with it,
    # but one that is may be so by chance. So this can show a plateau, and never rule one out.
    network = table_in(stats.attrs, "network")
    on_axis = stats[along].values.tolist()
    if "layers" in network:
        is_a_width = any(layer.get("width") in on_axis for layer in _all_layers(network["layers"]))
        return Trend.PLATEAU if is_a_width and name in _OF_THE_OUTPUT + _OF_THE_MIXTURE else Trend.UNKNOWN
    widths = [along if width in on_axis else width for width in network.get("widths", [])]
    trend = _trend({"network": network | {"widths": widths}}, name, along)
    return Trend.UNKNOWN if trend is Trend.ZERO else trend


def _trend(spec: dict[str, Any], name: str, along: str) -> Trend:
    network = spec.get("network", {})
    if "layers" in network:
        return _trend_of_layers(spec, name, along)
    widths = network.get("widths", network.get("width"))
    widths = widths if isinstance(widths, list) else [widths]
    if along not in widths:
        return Trend.UNKNOWN
    *earlier, last = (width in (along, "inf") for width in widths)
    if name in _TO_THE_MIXTURE:
        return Trend.ZERO if last else Trend.PLATEAU
    if name not in _OF_THE_OUTPUT + _OF_THE_MIXTURE:
        return Trend.UNKNOWN
    if name == "mmd2" and last and along not in widths[:-1] and not all(earlier):
        return Trend.MIXTURE
    # An input that is drawn anew for each network mixes the output's variance at any width.
    if not all(earlier) or not isinstance(spec.get("inputs", []), list):
        return Trend.PLATEAU
    if name in _OF_THE_OUTPUT and not last:
        return Trend.PLATEAU
    if name in ("mixing_cv2", "cov_y2", "cov_z2"):  # they leave out the output's bias
        # Orthogonal rows add a term in the last layer's width.
        return Trend.ZERO if last or network.get("weights") == "normal" else Trend.UNKNOWN
    return Trend.ZERO if _bias_is_gaussian_in_the_limit(network) else Trend.PLATEAU


def _all_layers(layers: list[Any]) -> list[dict[str, Any]]:
    """As tables, in order, each before those inside it."""
    tables = [each if isinstance(each, dict) else {"layer": each} for each in layers]
    inner = ([part for value in table.values() if isinstance(value, list) for part in value] for table in tables)
    return [each for table, own in zip(tables, inner, strict=True) for each in (table, *_all_layers(own))]


def _trend_of_layers(spec: dict[str, Any], name: str, along: str) -> Trend:
    """A plateau is ruled out only where the limit is surely Gaussian. It is not with attention, for one."""
    network = spec["network"]
    layers = _all_layers(network["layers"])
    *hidden, last = layers
    weighted = [each for each in hidden if each["layer"] in ("dense", "conv", "attention") or "width" in each]
    widths = [each.get("width", network.get("width", "inf")) for each in weighted]
    if along not in widths or name not in (*_TO_THE_MIXTURE, *_OF_THE_OUTPUT, *_OF_THE_MIXTURE):
        return Trend.UNKNOWN
    if name in _TO_THE_MIXTURE:
        return Trend.ZERO if widths[-1] in (along, "inf") else Trend.PLATEAU
    has_a_readout = last["layer"] == "dense" and _all_layers(network["layers"][-1:]) == [last]
    all_grow = all(width in (along, "inf") for width in widths) and isinstance(spec.get("inputs", []), list)
    # Without a first layer of its own, a block's skip carries the input itself.
    is_plain = layers[0] in weighted and all(each["layer"] in ("dense", "conv") for each in weighted)
    laws = {each.get(field, "normal") for each in (network, *layers) for field in ("weights", "biases")}
    is_normal = laws == {"normal"} and network.get("init") in (None, "he", "lecun", "critical")
    return Trend.ZERO if has_a_readout and all_grow and is_plain and is_normal else Trend.PLATEAU


def _bias_is_gaussian_in_the_limit(network: dict[str, Any]) -> bool:
    vanishes = network.get("bias_variance") == 0 or network.get("bias_scaling") == "fan_in"
    return vanishes or network.get("biases") == "normal"

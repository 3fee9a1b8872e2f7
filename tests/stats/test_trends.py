"""Which plateaus a network of layers rules out."""

import json

import numpy as np
import pytest
import xarray as xr

import gmdist
from gmdist.stats.trends import Trend, trend_along
from tests.network.test_layers import attention, dense, residual


def along_w(network, widths, values):
    columns = {"mmd2": values, "mmd2_se": values / 50, "mmd2_resolved": values > 0, "mmd2_reliable": values > 0}
    spec = json.dumps({"network": network, "inputs": [[1.0]]})
    return xr.Dataset({name: ("w", each) for name, each in columns.items()}, {"w": widths}, {"spec": spec})


@pytest.mark.parametrize(
    ("layers", "trend"),
    [
        (["conv", residual("relu", "conv", repeat=3), "flatten", "dense"], Trend.ZERO),
        (["dense", residual("relu", dense(2), "relu", "dense"), "dense"], Trend.PLATEAU),
        (["dense", attention("w"), "flatten", "dense"], Trend.PLATEAU),
        (["dense", "relu", dense(1, biases="uniform", bias_variance=1)], Trend.PLATEAU),
        ([residual("dense", "relu", dense(1), skip=[dense(1, weights="rademacher")])], Trend.PLATEAU),
    ],
)
def test_a_plateau_is_ruled_out_only_where_the_limit_is_gaussian(layers, trend):
    widths = np.array([8, 16, 32, 64])
    stats = along_w({"width": "w", "layers": layers}, widths, 1.0 / widths**2)
    assert trend_along(stats, "mmd2", "w") is trend
    assert np.isfinite(gmdist.width_needed(stats, "mmd2", "w", below=1e-9).width_high) == (trend is Trend.ZERO)


def test_an_infinite_cell_is_the_level():
    widths = np.array([4, 8, 16, 32, np.inf])
    stats = along_w({"widths": ["w", 256, "w"]}, widths, 4e-6 + 1 / widths**2)
    assert gmdist.width_needed(stats, "mmd2", "w", below=1e-6).width == np.inf
    assert gmdist.width_needed(stats, "mmd2", "w", below=5e-6).width.item() == pytest.approx(1000, rel=0.1)

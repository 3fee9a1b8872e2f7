"""The layers of a `Network`, as typed records. Each can also be written as a table, such as `{"layer": "conv"}`."""

from gmdist.network.layers.activation import Activation
from gmdist.network.layers.attention import Attention
from gmdist.network.layers.base import Layer
from gmdist.network.layers.conv import Conv
from gmdist.network.layers.dense import Dense
from gmdist.network.layers.layer_norm import LayerNorm
from gmdist.network.layers.pooling import AvgPool, Flatten, GlobalAvgPool
from gmdist.network.layers.residual import Residual

__all__ = [
    "Activation",
    "Attention",
    "AvgPool",
    "Conv",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "LayerNorm",
    "Residual",
]

"""The layer types. Importing a family registers its layers."""

from dragonlite.caffe.layers import (
    activation,
    arithmetic,
    convolution,
    data,
    dense,
    forks,
    host,
    loss,
    norm,
    pooling,
    recurrent,
    reduction,
    shape,
)

__all__ = [
    "activation",
    "arithmetic",
    "convolution",
    "data",
    "dense",
    "forks",
    "host",
    "loss",
    "norm",
    "pooling",
    "recurrent",
    "reduction",
    "shape",
]

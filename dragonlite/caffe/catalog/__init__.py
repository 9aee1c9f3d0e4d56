"""BVLC Caffe's layer types. Importing a family registers its layers."""

from dragonlite.caffe.catalog import (
    activation,
    arithmetic,
    convolution,
    data,
    dense,
    filtering,
    loss,
    norm,
    pooling,
    python,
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
    "filtering",
    "loss",
    "norm",
    "pooling",
    "python",
    "recurrent",
    "reduction",
    "shape",
]

"""The layer types. Importing a family registers its layers."""

from dragonlite.caffe.layers import (
    activation,
    arithmetic,
    data,
    dense,
    host,
    loss,
    norm,
    recurrent,
    shape,
    vision,
)

__all__ = [
    "activation",
    "arithmetic",
    "data",
    "dense",
    "host",
    "loss",
    "norm",
    "recurrent",
    "shape",
    "vision",
]

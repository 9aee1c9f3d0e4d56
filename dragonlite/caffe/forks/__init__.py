"""Layer types from Caffe's forks. Importing a family registers its layers."""

from dragonlite.caffe.forks import (
    batch_norm,
    dragon,
    losses,
    mobile,
    proposal,
    rcnn,
    segmentation,
    ssd,
)

__all__ = ["batch_norm", "dragon", "losses", "mobile", "proposal", "rcnn", "segmentation", "ssd"]

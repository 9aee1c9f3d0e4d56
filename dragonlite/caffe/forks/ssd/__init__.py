"""SSD (weiliu89/caffe)."""

from dragonlite.caffe.forks.ssd import data, features, loss, output, priors
from dragonlite.caffe.forks.ssd.evaluation import amend

__all__ = ["amend", "data", "features", "loss", "output", "priors"]

"""TI's Jacinto (tidsp/caffe-jacinto), which is based on NVIDIA's Caffe."""

from dragonlite.caffe.forks.ti import data
from dragonlite.caffe.forks.ti.quantizing import amend

__all__ = ["amend", "data"]

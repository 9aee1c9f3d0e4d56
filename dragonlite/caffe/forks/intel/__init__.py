"""Intel's Caffe (intel/caffe). Its solver's fields are in `solving`."""

from dragonlite.caffe.forks.intel import layers
from dragonlite.caffe.forks.intel.layers import amend

__all__ = ["amend", "layers"]

"""NVIDIA's Caffe (NVIDIA/caffe). Its solver's fields are in `solving`."""

from dragonlite.caffe.forks.nvidia import layers

__all__ = ["layers"]

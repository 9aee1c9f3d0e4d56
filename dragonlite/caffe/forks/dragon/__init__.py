"""Dragon (seetaresearch/dragon)."""

from dragonlite.caffe.forks.dragon import layers, losses, regions

__all__ = ["layers", "losses", "regions"]

"""FlowNet 2 (lmb-freiburg/flownet2), which estimates optical flow."""

from dragonlite.caffe.forks.flownet import augmentation, data, layers, losses

__all__ = ["augmentation", "data", "layers", "losses"]

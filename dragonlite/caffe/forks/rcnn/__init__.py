"""Fast and Faster R-CNN (rbgirshick/caffe-fast-rcnn), and PVANet's proposals."""

from dragonlite.caffe.forks.rcnn import loss, proposal, regions

__all__ = ["loss", "proposal", "regions"]

"""Cascade R-CNN (zhaoweicai/cascade-rcnn)."""

from dragonlite.caffe.forks.cascade import anchors, data, regions, targets

__all__ = ["anchors", "data", "regions", "targets"]

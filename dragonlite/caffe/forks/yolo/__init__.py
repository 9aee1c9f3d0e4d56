"""What the ports of Darknet's YOLO have in common."""

from dragonlite.caffe.forks.yolo import layers

__all__ = ["layers"]

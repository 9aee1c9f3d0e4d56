"""Where pycaffe keeps its protobuf messages."""

from dragonlite.caffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]

"""`caffe.io`: images and protobuf messages to arrays, and arrays to a net's inputs."""

from dragonlite.caffe.io.images import load_image, oversample
from dragonlite.caffe.io.messages import (
    array_to_blobproto,
    array_to_datum,
    arraylist_to_blobprotovector_str,
    blobproto_to_array,
    blobprotovector_str_to_arraylist,
    datum_to_array,
)
from dragonlite.caffe.io.resize import resize_image
from dragonlite.caffe.io.transformer import Transformer
from dragonlite.caffe.proto import caffe_pb2

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",  # many scripts reach the messages as caffe.io.caffe_pb2
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]

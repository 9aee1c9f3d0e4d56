"""The functions with which SSD's scripts write their nets, under the names that they import."""

from __future__ import annotations

import os

import dragonlite.caffe as caffe
from dragonlite.caffe.compat.ssd_nets.blocks import (
    ConvBNLayer,
    InceptionTower,
    ResBody,
    UnpackVariable,
)
from dragonlite.caffe.compat.ssd_nets.bodies import (
    InceptionV3Body,
    ResNet101Body,
    ResNet152Body,
    VGGNetBody,
    ZFNetBody,
)
from dragonlite.caffe.compat.ssd_nets.heads import CreateAnnotatedDataLayer, CreateMultiBoxHead
from dragonlite.caffe.net_spec import layers as L
from dragonlite.caffe.net_spec import params as P
from dragonlite.proto import caffe_pb2

# Scripts get `L`, `P`, `caffe_pb2` and `os` too from `from caffe.model_libs import *`.
__all__ = [
    "ConvBNLayer",
    "CreateAnnotatedDataLayer",
    "CreateMultiBoxHead",
    "InceptionTower",
    "InceptionV3Body",
    "L",
    "P",
    "ResBody",
    "ResNet101Body",
    "ResNet152Body",
    "UnpackVariable",
    "VGGNetBody",
    "ZFNetBody",
    "caffe",
    "caffe_pb2",
    "check_if_exist",
    "make_if_not_exist",
    "os",
]


def check_if_exist(path: str) -> bool:
    return os.path.exists(path)


def make_if_not_exist(path: str) -> None:
    os.makedirs(path, exist_ok=True)

"""OpenCV 4's `cv2.dnn`, for Caffe nets. Names that are not here come from OpenCV itself."""

from typing import Any

from dragonlite.dnn import opencv as _opencv
from dragonlite.dnn import patch as _patch
from dragonlite.dnn.constants import *  # noqa: F403
from dragonlite.dnn.constants import NAMES as _CONSTANTS
from dragonlite.dnn.custom import registerLayer, unregisterLayer
from dragonlite.dnn.images import blobFromImage, blobFromImages
from dragonlite.dnn.layer import Layer
from dragonlite.dnn.models import (
    ClassificationModel,
    DetectionModel,
    KeypointsModel,
    Model,
    SegmentationModel,
)
from dragonlite.dnn.net import Net
from dragonlite.dnn.reading import readNet, readNetFromCaffe

# OpenCV's Python has these two outside cv2.dnn, under longer names.
dnn_registerLayer, dnn_unregisterLayer = registerLayer, unregisterLayer

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "blobFromImage",
    "blobFromImages",
    "dnn_registerLayer",
    "dnn_unregisterLayer",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]
__all__ += _CONSTANTS

_patch.share_registrations()


def __getattr__(name: str) -> Any:
    return _opencv.borrow(name)

"""Reading a net from files or from buffers."""

from __future__ import annotations

import os
from typing import Any, TypeGuard

import numpy as np

from dragonlite.base.files import StrPath, decode_text, is_text, read_bytes, reject_impostor
from dragonlite.caffe.formats.definition import define
from dragonlite.caffe.formats.dialects.index import OPENCV
from dragonlite.caffe.formats.hdf5_weights import read_hdf5_weights
from dragonlite.caffe.formats.prototxt import MAX_PROTOTXT_BYTES
from dragonlite.caffe.formats.weights import LayerWeights, StoredBlob, is_hdf5, read_caffemodel
from dragonlite.dnn import opencv
from dragonlite.dnn.net import Net
from dragonlite.dnn.parser import TolerantParser
from dragonlite.errors import DTypeError, FormatError
from dragonlite.proto import caffe_pb2

_BUFFER = "<buffer>"
_TEXT_ENDINGS, _WEIGHT_ENDINGS = (".prototxt",), (".caffemodel", ".caffemodel.h5", ".int8")


def _is_path(value: object) -> TypeGuard[StrPath]:
    return isinstance(value, str | os.PathLike)


def _content(value: Any, kind: str) -> bytes:
    if _is_path(value):
        return read_bytes(value, kind, MAX_PROTOTXT_BYTES if kind == "prototxt" else None)
    if isinstance(value, bytes | bytearray | memoryview) or (
        isinstance(value, np.ndarray) and value.itemsize == 1
    ):
        content = bytes(value)
        reject_impostor(content, _BUFFER, kind)
        return content
    message = f"the {kind} cannot be a {type(value).__name__}"
    raise DTypeError(message, fix="give a path, bytes, or an array of uint8")


def _weights(model: Any) -> list[LayerWeights]:
    if _is_path(model) and is_hdf5(model):
        stored = read_hdf5_weights(model).items()
        return [LayerWeights(name, "", [blobs[i] for i in sorted(blobs)]) for name, blobs in stored]
    if model is None or (hasattr(model, "__len__") and not len(model)):
        return []
    name = model if _is_path(model) else _BUFFER
    layers = read_caffemodel(name, _content(model, "caffemodel"))
    return [x._replace(blobs=[StoredBlob(blob.data.copy()) for blob in x.blobs]) for x in layers]


@opencv.public
def readNetFromCaffe(
    prototxt: Any = None,
    caffeModel: Any = None,
    *,
    bufferProto: Any = None,
    bufferModel: Any = None,
) -> Net:
    """The TEST net of a prototxt, with a caffemodel's weights. Each is a path or a buffer."""
    given = prototxt if bufferProto is None else bufferProto
    name = os.fspath(given) if _is_path(given) else _BUFFER
    content = _content(given, "prototxt")
    parser, message = TolerantParser(decode_text(content), name), caffe_pb2.NetParameter()
    try:
        source = parser.parse(message)
    except FormatError:
        if is_text(content):
            raise
        fix = "check the order of the arguments: the prototxt comes first, then the weights"
        raise FormatError(f"{name!r} is a binary file, not a text prototxt", fix=fix) from None
    message.state.phase = caffe_pb2.TEST
    weights = _weights(caffeModel if bufferModel is None else bufferModel)
    return Net(define(message, source, message.state, OPENCV), weights, parser.extras)


@opencv.public
def readNet(*args: Any, **kwargs: Any) -> Any:
    """`readNet(model, config, framework)`, or `readNet("caffe", bufferModel, bufferConfig)`.

    The two paths may come in either order. Other frameworks' files go to OpenCV.
    """
    buffers = "bufferModel" in kwargs or (
        args[1:] and args[1] is not None and not _is_path(args[1])
    )
    names = (
        ("framework", "bufferModel", "bufferConfig")
        if buffers
        else ("model", "config", "framework")
    )
    given = dict(zip(names, args, strict=False)) | kwargs
    framework = str(given.get("framework") or "").lower()
    if buffers and framework == "caffe":
        return readNetFromCaffe(given.get("bufferConfig"), given["bufferModel"])
    model, config = (os.fspath(x) if _is_path(x := given.get(name)) else "" for name in names[:2])
    swapped = model.lower().endswith(_TEXT_ENDINGS) or config.lower().endswith(_WEIGHT_ENDINGS)
    if swapped:
        model, config = config, model
    by_ending = model.lower().endswith(_WEIGHT_ENDINGS) or config.lower().endswith(_TEXT_ENDINGS)
    if framework != "caffe" and (framework or not by_ending):
        return opencv.borrow("readNet")(*args, **kwargs)
    if not config:
        message = f"{model!r} has only weights, and the net's layers are in a prototxt"
        raise FormatError(message, fix="write readNet(caffemodel, prototxt)")
    return readNetFromCaffe(config, model)

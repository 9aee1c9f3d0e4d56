"""The second syntax, `layers { type: CONVOLUTION ... }`."""

from __future__ import annotations

from dataclasses import replace

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.upgrade.located import Located
from dragonlite.proto import caffe_pb2

# The types whose new names are not simply their words, capitalised and joined.
_IRREGULAR = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "CONVOLUTION3D": "Convolution3D",
    "DECONVOLUTION3D": "Deconvolution3D",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "POOLING3D": "Pooling3D",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# Lists with one entry for each parameter, and their fields in a `param` block.
_PER_PARAMETER = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_DATA_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "VideoData": "image_data_param",
    "WindowData": "window_data_param",
}
#: Settings that data layers had of their own, before there was a `transform_param`.
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def to_current(old: Located) -> Located:
    """The `LayerParameter` for a V1 layer."""
    layer = old.blank(caffe_pb2.LayerParameter)
    blocks: list[Located] = []
    for field in old.fields():
        if field == "type":
            _put_type(layer, old)
        elif field in _PER_PARAMETER:
            for index, (value, where) in enumerate(old.values(field)):
                if index == len(blocks):
                    blocks.append(Located(caffe_pb2.ParamSpec(), Source(where.file, where.line)))
                blocks[index].put(_PER_PARAMETER[field], value, where)
        else:
            layer.take(field, old, field)
    for block in blocks:
        layer.put("param", block.message, block.source)
    if name := _DATA_BLOCKS.get(layer.message.type):
        settings = Located(getattr(layer.message, name), layer.source.child(name))
        for field in settings.fields():
            if field in TRANSFORM_FIELDS:
                layer.take(f"transform_param.{field}", settings, field)
                settings.clear(field)
    return layer


def _put_type(layer: Located, old: Located) -> None:
    """Give `layer` the present name of `old`'s type, and keep the file's spelling for errors."""
    v1_name = caffe_pb2.V1LayerParameter.LayerType.Name(old.message.type)
    name = _IRREGULAR.get(v1_name, "".join(word.capitalize() for word in v1_name.split("_")))
    where = old.source.child("type")
    layer.put("type", name, replace(where, upgraded=(name, where.spelling(v1_name))))

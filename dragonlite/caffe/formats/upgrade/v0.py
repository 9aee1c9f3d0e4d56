"""The first syntax, `layers { layer { type: "conv" ... } }`, in which all types share fields."""

from __future__ import annotations

from dataclasses import replace

from dragonlite.caffe.formats.upgrade.located import Located
from dragonlite.errors import NetError, Origin, caution, did_you_mean
from dragonlite.proto import caffe_pb2

# Each type's V1 name, which is its own in capitals but for these.
_RENAMED = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
_TYPES = (
    *_RENAMED,
    *("accuracy", "bnll", "concat", "data", "dropout", "euclidean_loss", "flatten", "hdf5_data"),
    *("hdf5_output", "im2col", "infogain_loss", "lrn", "multinomial_logistic_loss", "relu"),
    *("sigmoid", "softmax", "softmax_loss", "split", "tanh", "window_data"),
)

_WEIGHTS = ("num_output", "biasterm", "weight_filler", "bias_filler")
_WINDOW = ("kernelsize", "stride", "pad")
_BATCHES = ("source", "batchsize")
_SAMPLING = ("det_fg_threshold", "det_bg_threshold", "det_fg_fraction")
# The fields that each type takes. They move to the block that is named after its V1 type.
_SETTINGS = {
    "concat": ("concat_dim",),
    "conv": (*_WEIGHTS, *_WINDOW, "group"),
    "data": (*_BATCHES, "rand_skip"),
    "dropout": ("dropout_ratio",),
    "hdf5_data": _BATCHES,
    "images": (*_BATCHES, "rand_skip", "shuffle_images", "new_height", "new_width"),
    "infogain_loss": ("source",),
    "innerproduct": _WEIGHTS,
    "lrn": ("local_size", "alpha", "beta", "k"),
    "pool": (*_WINDOW, "pool"),
    "window_data": (*_BATCHES, *_SAMPLING, "det_context_pad", "det_crop_mode"),
}
_TRANSFORMS = ("scale", "meanfile", "cropsize", "mirror")
_UNCHANGED = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_SPELLINGS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}


def to_v1(layers: list[Located]) -> list[Located]:
    """`layers`, with the V0 ones rewritten as V1. A padding layer becomes its readers' `pad`."""
    paddings: dict[str, Located] = {}
    kept = []
    for layer in layers:
        for name in layer.message.bottom:
            if name in paddings:
                _absorb(layer, paddings[name])
        for name in layer.message.top:
            paddings.pop(name, None)
        if layer.message.layer.type == "padding":
            paddings.update(dict.fromkeys(layer.message.top, layer))
            continue
        if layer.message.HasField("layer"):
            _spread_fields(layer)
        kept.append(layer)
    return kept


def _inner(layer: Located) -> Located:
    return Located(layer.message.layer, layer.source.child("layer"))


def _origin(old: Located, field: str) -> Origin:
    return old.source.child(field).origin(old.message.name, old.message.type)


def _absorb(layer: Located, padding: Located) -> None:
    """Make `layer` read the bottom of the layer `padding`, and do that padding itself."""
    ends = (layer.message.bottom, padding.message.bottom, padding.message.top)
    if layer.message.layer.type not in ("conv", "pool") or any(len(end) != 1 for end in ends):
        reader = layer.message.layer.name or layer.message.name
        raise NetError(
            f"it cannot be merged into layer {reader!r}, which reads its top",
            origin=_origin(_inner(padding), "type"),
            fix="give it one bottom and one top, which only conv and pool layers read",
        )
    _inner(layer).take("pad", _inner(padding), "pad")
    layer.clear("bottom")
    layer.take("bottom", padding, "bottom")


def _spread_fields(layer: Located) -> None:
    """Move the fields of a V0 layer to their places in the V1 layer that holds it."""
    old = _inner(layer)
    kind = old.message.type
    if kind not in _TYPES:
        raise NetError(
            f"unknown layer type {kind!r}",
            origin=_origin(old, "type"),
            fix=did_you_mean(kind, _TYPES) or f"in this syntax the types are {', '.join(_TYPES)}",
        )
    v1_type = _RENAMED.get(kind, kind.upper())
    for field in old.fields():
        name = _SPELLINGS.get(field, field.removeprefix("det_"))
        if field == "type":
            number = caffe_pb2.V1LayerParameter.LayerType.Value(v1_type)
            layer.put("type", number, replace(old.source.child("type"), upgraded=(v1_type, kind)))
        elif field in _UNCHANGED:
            layer.take(field, old, field)
        elif field in _TRANSFORMS:
            layer.take(f"transform_param.{name}", old, field)
        elif field in _SETTINGS.get(kind, ()):
            layer.take(f"{v1_type.lower()}_param.{name}", old, field)
        else:
            caution(f"{_origin(old, field)}: this type has no use for {field}")
    layer.clear("layer")

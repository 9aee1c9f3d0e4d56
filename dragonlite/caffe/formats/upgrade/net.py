"""A whole net, from any syntax to the current one."""

from __future__ import annotations

import copy

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.upgrade import v0, v1
from dragonlite.caffe.formats.upgrade.located import Located
from dragonlite.errors import NetError, caution
from dragonlite.proto import Message, caffe_pb2

_INPUT_FIELDS = ("input", "input_shape", "input_dim")


def upgrade_net(message: Message, source: Source) -> tuple[Message, Source]:
    """A net with `layer` blocks only, and their lines. The arguments are left as they are."""
    net = Located(message, source)
    if message.layers and message.layer:
        rarer = min("layers", "layer", key=lambda field: len(getattr(message, field)))
        raise NetError(
            "the net mixes old 'layers' blocks with new 'layer' blocks",
            origin=source.child(rarer).origin(),
            fix="use one kind; `dragonlite upgrade` rewrites a file that has only 'layers'",
        )
    old = v0.to_v1([Located(*copy.deepcopy(pair)) for pair in net.values("layers")])
    current = [Located(*pair) for pair in net.values("layer")]

    result = net.blank(caffe_pb2.NetParameter)
    for field in net.fields():
        if field not in ("layers", "layer", *_INPUT_FIELDS):
            result.take(field, net, field)
    for layer in (*_input_layers(net), *map(v1.to_current, old), *current):
        result.put("layer", layer.message, layer.source)
    for proto in result.message.layer:
        # Old nets list the running statistics as parameters, which no solver may change.
        if proto.type == "BatchNorm" and len(proto.param) == 3:
            for block in proto.param:
                block.lr_mult = block.decay_mult = 0
    return result.message, result.source


def _input_layers(net: Located) -> list[Located]:
    """The Input layer that stands for the net's own `input` fields, if it has any."""
    message = net.message
    if not message.input:
        return []
    where = net.source.child("input")
    shapes = [list(shape.dim) for shape in message.input_shape]
    count = len(message.input)
    # C3D gives each input a length too.
    in_time = any(layer.type == layer.CONVOLUTION3D for layer in message.layers)
    rank = 5 if in_time and len(message.input_dim) == 5 * count else 4
    shapes += [message.input_dim[i : i + rank] for i in range(0, len(message.input_dim), rank)]
    if len(shapes) not in (0, count) or len(message.input_dim) % rank:
        error = NetError(
            f"{count} inputs have {len(message.input_shape)} input_shape and "
            f"{len(message.input_dim)} input_dim fields",
            origin=where.origin(),
            fix="give each input one input_shape, or four input_dim",
        )
        if (len(message.input_shape) or len(message.input_dim) // 4) < count:
            raise error
        del shapes[count:]
        error.message += f"; as in Caffe, the shapes are {', '.join(map(str, shapes))}"
        caution(str(error))
    proto = caffe_pb2.LayerParameter(name="input", type="Input")
    layer = Located(proto, Source(where.file, where.line))
    layer.take("top", net, "input")
    for shape in shapes:
        proto.input_param.shape.add(dim=shape)
    return [layer]

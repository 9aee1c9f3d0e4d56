"""Ways to damage bytes, text, prototxts and HDF5 files. All draw from a `random.Random`."""

import io
import re

import h5py
import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from dragonlite.proto import caffe_pb2

SMALL = [0, 0, 1, 1, 2, 3, 4, 5, 7, 33]
LARGE = [255, 65536, 2**31 - 1, 2**32 - 1, 2**62]
REALS = [0, 1, -1, 0.5, -0.5, 2, 1e-40, 1e10, 3e38, -3e38, float("inf"), float("nan")]
NAMES = ["", "x", "y", "data", "label", "loss", "a/b", "a\nb", "\0", "%s{0}", "é", ".", "n" * 300]
WORDS = ["constant", "gaussian", "uniform", "xavier", "msra", "bilinear", "positive_unitball"]
WORDS += ["step", "exp", "inv", "multistep", "poly", "sigmoid", "L1", "L2"]
WORDS += ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]
TOKENS = [*"{}[]<>:,;#\"'\\-\n\t\0\ufeff", "nan", "1e999", "0x", "9" * 5000, "layer", "layers"]
_TOKEN = re.compile(r"\s+|[\w.]+|.", re.DOTALL)


def damaged_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Padding and pixels would otherwise take nearly all the hits.
        places = [rng.randrange(len(data) + 1) for _ in range(30)]
        at = next((i for i in places if any(data[max(i - 2, 0) : i + 2])), 0)
        length, kind = rng.choice([1, 1, 2, 4, 8, 64]), rng.randrange(10)
        if kind == 0:
            del data[at:]
        elif kind == 1:
            del data[at : at + length]
        elif kind == 2:
            data[at:at] = data[at : at + length]
        elif kind < 6:
            data[at : at + length] = bytes([rng.choice([0, 1, 0x7F, 0x80, 0xFF])]) * length
        elif at < len(data):
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def damaged_text(content, rng):
    tokens = _TOKEN.findall(content.decode())
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(tokens))
        number = str(rng.choice([*SMALL, *LARGE, *REALS]))
        tokens[at] = rng.choice(["", number, f"-{number}", rng.choice(TOKENS), rng.choice(tokens)])
    return "".join(tokens).encode(rng.choice(["utf-8"] * 8 + ["utf-16", "utf-8-sig"]))


def change_message(message, rng, names):
    """Set, clear or repeat one field, at any depth. `names` are strings that mean something."""
    present = [field for field, _ in message.ListFields()]
    blocks = [field for field in present if field.message_type]
    if blocks and rng.random() < 0.8:
        value = getattr(message, rng.choice(blocks).name)
        if _is_list(value):  # the first layer is only the input
            value = value[-1] if rng.random() < 0.5 else rng.choice(value)
        return change_message(value, rng, names)
    field = rng.choice(present if present and rng.random() < 0.5 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field in present and rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type:
        block = value.add() if _is_list(value) else value
        block.SetInParent()
        change_message(block, rng, names)
    elif not _is_list(value):
        setattr(message, field.name, _value(field, rng, names))
    elif value and rng.random() < 0.6:
        value[rng.randrange(len(value))] = _value(field, rng, names)
    elif value and rng.random() < 0.5:
        value.pop()
    else:
        value.extend([_value(field, rng, names)] * rng.choice([1, 1, 1, 2, 3, 40]))
    return None


def _is_list(value):
    return hasattr(value, "extend")


def _value(field, rng, names):
    kind = field.cpp_type
    if kind == FieldDescriptor.CPPTYPE_BOOL:
        return rng.random() < 0.5
    if kind == FieldDescriptor.CPPTYPE_ENUM:
        return rng.choice(field.enum_type.values).number
    if kind == FieldDescriptor.CPPTYPE_STRING:
        is_type = field.name == "type" and field.containing_type is _LAYER
        text = rng.choice(names if is_type else rng.choice([NAMES, WORDS]))
        return text.encode() if field.type == FieldDescriptor.TYPE_BYTES else text
    if kind in (FieldDescriptor.CPPTYPE_FLOAT, FieldDescriptor.CPPTYPE_DOUBLE):
        return rng.choice(REALS)
    number = rng.choice(SMALL if rng.random() < 0.8 else LARGE)
    if kind in (FieldDescriptor.CPPTYPE_UINT32, FieldDescriptor.CPPTYPE_UINT64):
        return min(number, 2**32 - 1)
    most = 2**31 - 1 if kind == FieldDescriptor.CPPTYPE_INT32 else number
    return min(number, most) * rng.choice([1, 1, -1])


_LAYER = caffe_pb2.LayerParameter.DESCRIPTOR


def rearranged_hdf5(content, rng):
    """A well-formed file, in which one member is not what its reader expects."""
    stream = io.BytesIO(content)
    with h5py.File(stream, "r+") as file:
        names = []
        file.visit(names.append)
        name, kind = rng.choice(names), rng.randrange(6)
        del file[name]
        if kind == 0:
            file.create_group(name)
        elif kind == 1:
            file[name] = h5py.SoftLink(rng.choice([f"/{name}", "/nothing", "/"]))
        elif kind == 2:
            file.create_dataset(name, (2**20, 2**20), "f4", chunks=(4, 4))
        elif kind == 3:
            file[name] = rng.choice(["text", h5py.Empty("f4"), 2**40, -1, float("nan"), 1e300])
        elif kind == 4:
            shape = [rng.choice(SMALL) for _ in range(rng.randrange(4))]
            file[name] = np.ones(shape, rng.choice(["f2", ">f8", "i8", "c8", "S3", "?", "f4,i4"]))
    return stream.getvalue()

"""The file of a saved function, a workspace or an int8 net: a header, a message, and values."""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from dragonlite.base.files import StrPath, atomic_write, read_bytes, starts_with
from dragonlite.core.dtypes import BOOL, DType, dtypes_by_name
from dragonlite.core.memory import Array
from dragonlite.errors import DTypeError, Error, FormatError
from dragonlite.proto import Message, graph_pb2

# The signature, the version, the CRC-32 of all that follows the header, and the message's length.
# Values lie outside the message, which protobuf limits to 2 GB.
_HEADER = struct.Struct("<16sIIQ")


@dataclass(frozen=True)
class Format:
    """One kind of archive: its signature, its version and the type of its message."""

    #: What errors call such a file.
    kind: str
    signature: bytes
    #: Rises whenever an older reader would misread a newer file.
    version: int
    message: Message
    #: The function that opens such a file, for errors.
    reader: str


FUNCTION = Format("saved function", b"DragonLite graph", 1, graph_pb2.GraphDef, "load_function")
WORKSPACE = Format(
    "saved workspace", b"DragonLite state", 1, graph_pb2.WorkspaceDef, "Workspace.restore"
)
CHECKPOINT = Format("checkpoint", b"DragonLite check", 1, graph_pb2.WorkspaceDef, "load_checkpoint")


@dataclass
class Archive:
    version: int
    message: Message
    #: Read-only, one for each of `message.tensors`.
    values: list[Array]


def write_archive(
    path: StrPath, form: Format, message: Message, tensors: Iterable[tuple[str, Array]]
) -> None:
    """Write `message` and the named `tensors` to a file. It adds their entries to `message`."""
    values = []
    for name, array in tensors:
        message.tensors.add(name=name, dtype=array.dtype.name, shape=array.shape)
        values.append(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1))
    parts = [
        message.SerializeToString(deterministic=True),
        *(x.view(np.uint8).data for x in values),
    ]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    with atomic_write(_name_of(path)) as file:
        file.write(_HEADER.pack(form.signature, form.version, checksum, len(parts[0])))
        file.writelines(parts)


def is_saved_function(path: StrPath) -> bool:
    """Whether a file starts as a saved function does. False if it cannot be read."""
    return starts_with(path, FUNCTION.signature)


def read_archive(path: StrPath, form: Format, content: memoryview | None = None) -> Archive:
    """Read and check an archive. If its `content` is given, `path` only names it in errors."""
    name = _name_of(path)
    content = memoryview(read_bytes(name, form.kind)) if content is None else content
    if (signature := content[: len(form.signature)]) != form.signature:
        other = next(
            (x for x in (FUNCTION, WORKSPACE, CHECKPOINT) if signature == x.signature), None
        )
        raise FormatError(
            f"{name!r} is not a {form.kind}" + (f" but a {other.kind}" if other else ""),
            fix=f"read it with {other.reader}"
            if other
            else "check the path; a caffemodel or a prototxt is read by caffe.Net",
        )
    with reading(name, form):
        if len(content) < _HEADER.size:
            raise FormatError("it is cut short")
    _, version, checksum, length = _HEADER.unpack_from(content)
    if version > form.version:
        raise FormatError(
            f"the {form.kind} {name!r} has format version {version}, "
            f"but this release reads only up to version {form.version}",
            fix="upgrade DragonLite",
        )
    with reading(name, form):
        body = content[_HEADER.size :]
        if not version or zlib.crc32(body) != checksum:
            raise FormatError("its checksum is wrong, so it is cut short or has been changed")
        try:
            message = form.message.FromString(bytes(body[:length]))
        except (DecodeError, UnicodeDecodeError):
            raise FormatError("its message cannot be parsed") from None
        return Archive(version, message, _values(message.tensors, body[length:]))


@contextmanager
def reading(path: StrPath, form: Format) -> Iterator[None]:
    """Report any `Error` that is raised in the block as damage to the file at `path`."""
    try:
        yield
    except Error as error:
        raise FormatError(
            f"the {form.kind} {os.fspath(path)!r} is damaged: {error.message}",
            fix="copy or save it again",
        ) from None


def stored_dtype(name: str) -> DType:
    """The dtype that a file names. It is looked up, since NumPy would parse any string."""
    if (dtype := dtypes_by_name().get(name)) is None:
        raise FormatError(f"{name!r} is not a dtype")
    return dtype


def _name_of(path: StrPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"a path is needed, not {type(path).__name__}", fix="name a file")
    return os.fspath(path)


def _values(tensors: Sequence[Message], data: memoryview) -> list[Array]:
    values, start = [], 0
    for tensor in tensors:
        dtype = stored_dtype(tensor.dtype)
        end = start + math.prod(tensor.shape[:64]) * dtype.itemsize
        try:
            flat = np.frombuffer(data[start:end], dtype.newbyteorder("<"))
            array = flat.reshape(tuple(tensor.shape)).astype(dtype, copy=False)
        except (ValueError, OverflowError):
            raise FormatError(
                f"the values of tensor {tensor.name!r} do not fit its shape"
            ) from None
        values.append(np.asarray(array.view(np.uint8) != 0) if dtype == BOOL else array)
        start = end
    if start != len(data):
        raise FormatError("it has more values than its tensors hold")
    return values

"""Caffe's binary files: caffemodels, solver states, and single blobs such as mean images."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import (
    StrPath,
    atomic_write,
    decode_name,
    is_text,
    read_whole,
    starts_with,
)
from dragonlite.caffe.formats.stored_blob import (
    DATA,
    LEGACY_SIZES,
    SHAPE,
    StoredBlob,
    decode_blob,
    encode_blob,
)
from dragonlite.caffe.formats.wire import (
    DELIMITED,
    FIXED32,
    VARINT,
    Field,
    WireError,
    delimited_field,
    read_fields,
)
from dragonlite.core.quantization import Grid
from dragonlite.errors import FormatError
from dragonlite.proto import Message, caffe_pb2

__all__ = [
    "LayerWeights",
    "SolverState",
    "StoredBlob",
    "by_name",
    "is_hdf5",
    "read_blob_file",
    "read_caffemodel",
    "read_solverstate",
    "write_blob_file",
    "write_caffemodel",
    "write_solverstate",
]

_HDF5_SIGNATURE = b"\x89HDF"
INT8_SIGNATURE = b"DragonLite int8 "

_CAFFEMODEL, _SOLVER_STATE, _BLOB_FILE = "caffemodel", "solver state", "blob file"
_USES = {
    _CAFFEMODEL: "a .caffemodel holds weights",
    _SOLVER_STATE: "a .solverstate resumes training",
    _BLOB_FILE: "a .binaryproto holds one array, such as a mean image",
}


class _Syntax(NamedTuple):
    """The numbers of a layer's fields. They are spelt out, so that reading needs no protobuf."""

    name: int
    type: int
    blobs: int


_CURRENT, _V1, _V0 = _Syntax(1, 2, 7), _Syntax(4, 5, 6), _Syntax(1, 2, 50)
_LAYER, _V1_LAYERS = 100, 2  # of NetParameter
_V0_LAYER = 1  # of V1LayerParameter
_LAYER_SYNTAXES = {_LAYER: _CURRENT, _V1_LAYERS: _V1}
_ITER, _LEARNED_NET, _HISTORY, _CURRENT_STEP = 1, 2, 3, 4  # of SolverState
_MINIMUM_LOSS, _LAST_EVENT = 5, 6  # in SSD's fork
# A field of a solver state that Caffe passes over, far beyond those that its forks have added.
_RUN_STATE_FIELD = 17484


class LayerWeights(NamedTuple):
    """A layer of a caffemodel."""

    name: str
    #: The layer's type. The V1 syntax stores the number of an enum.
    stored_type: str | int
    blobs: list[StoredBlob]
    #: Only from an int8 file: for each bottom, the grid that the layer reads it on, if any.
    grids: tuple[Grid | None, ...] = ()

    @property
    def type(self) -> str:
        """The type as its file spells it: "Convolution", "CONVOLUTION" (V1) or "conv" (V0)."""
        if isinstance(self.stored_type, str):
            return self.stored_type
        names = {number: name for name, number in caffe_pb2.V1LayerParameter.LayerType.items()}
        return str(names.get(self.stored_type, self.stored_type))


def by_name(layers: Iterable[LayerWeights]) -> Mapping[str, Iterator[LayerWeights]]:
    """An iterator over the layers of each name; an empty one for a name that no layer has."""
    lists = defaultdict(list)
    for layer in layers:
        lists[layer.name].append(layer)
    return defaultdict(lambda: iter(()), {name: iter(some) for name, some in lists.items()})


class Plateau(NamedTuple):
    """What lr_policy "plateau" remembers: the lowest loss so far, and when it last acted."""

    lowest_loss: float = 1e38
    since: int = 0


@dataclass(eq=False)
class SolverState:
    """What a solver needs to resume, beside the weights in the caffemodel at `learned_net`."""

    iteration: int = 0
    learned_net: str = ""
    history: list[NDArray[np.float32]] = field(default_factory=list)
    current_step: int = 0
    #: An encoded RunState of resume.proto, which Caffe's own files lack.
    run_state: bytes = b""
    plateau: Plateau = field(default_factory=Plateau)


def is_hdf5(path: StrPath) -> bool:
    """Whether a file starts with HDF5's signature. False if it cannot be read."""
    return starts_with(path, _HDF5_SIGNATURE)


def read_caffemodel(path: StrPath, buffer: bytes | None = None) -> list[LayerWeights]:
    """Every layer of a caffemodel in any of the three syntaxes, with or without blobs, in order.

    With a `buffer`, `path` only names it in errors. The arrays are views of the file's bytes, so
    copy any that is to be changed or kept. An int8 file may stand in for a caffemodel.
    """
    whole = read_whole(os.fspath(path), _CAFFEMODEL) if buffer is None else memoryview(buffer)
    if whole[: len(INT8_SIGNATURE)] == INT8_SIGNATURE:
        from dragonlite.caffe.formats.int8 import read_int8

        return read_int8(path, whole)
    with _reading(path, _CAFFEMODEL, whole) as content:
        return [
            _decode_layer(part.content(), _LAYER_SYNTAXES[part.number])
            for part in read_fields(content)
            if part.number in _LAYER_SYNTAXES
        ]


def _decode_layer(encoded: memoryview, syntax: _Syntax) -> LayerWeights:
    """A layer's name, type and blobs. Forks disagree on the numbers of its other fields."""
    name, blobs = "", []
    kind: str | int = ""
    for part in read_fields(encoded):
        if part.number == syntax.name:
            name = _string(part)
        elif part.number == syntax.type:
            kind = part.integer() if syntax is _V1 else _string(part)
        elif part.number == syntax.blobs:
            try:
                blobs.append(decode_blob(part.content()))
            except WireError as error:
                raise WireError(f"in layer {name!r}, {error}") from None
        elif syntax is _V1 and part.number == _V0_LAYER:
            return _decode_layer(part.content(), _V0)
    if kind == "BatchNorm" and len(blobs) == 5:
        blobs = _nvidia_batch_norm(blobs)
    return LayerWeights(name, kind, blobs)


def _nvidia_batch_norm(blobs: list[StoredBlob]) -> list[StoredBlob]:
    """The five blobs of NVIDIA's BatchNorm, in today's order and shapes.

    That fork's older files have the scale and the shift first, and 4 axes for all.
    """
    if blobs[4].data.size == 1 < blobs[2].data.size:
        blobs = blobs[2:] + blobs[:2]
    return [blob if blob.data.ndim == 1 else StoredBlob(blob.data.ravel()) for blob in blobs]


def write_caffemodel(
    path: StrPath, name: str, layers: Iterable[tuple[Message, Sequence[ArrayLike | StoredBlob]]]
) -> None:
    """Save each LayerParameter with the given arrays as its blobs, in place of any that it has."""
    with atomic_write(path) as file:
        file.write(caffe_pb2.NetParameter(name=name).SerializeToString())
        for layer, arrays in layers:
            settings = caffe_pb2.LayerParameter()
            settings.CopyFrom(layer)
            settings.ClearField("blobs")
            chunks = [settings.SerializeToString()]
            for array in arrays:
                data, diff = (
                    (array.data, array.diff) if isinstance(array, StoredBlob) else (array, None)
                )
                chunks += delimited_field(_CURRENT.blobs, encode_blob(data, diff))
            file.writelines(delimited_field(_LAYER, chunks))


def read_solverstate(path: StrPath) -> SolverState:
    state = SolverState()
    with _reading(path, _SOLVER_STATE) as content:
        for part in read_fields(content):
            if part.number == _ITER:
                state.iteration = part.integer()
            elif part.number == _LEARNED_NET:
                state.learned_net = os.fsdecode(bytes(part.content()))
            elif part.number == _HISTORY:
                state.history.append(decode_blob(part.content()).data.copy())
            elif part.number == _CURRENT_STEP:
                state.current_step = part.integer()
            elif (part.number, part.wire_type) == (_MINIMUM_LOSS, FIXED32):
                lowest = np.frombuffer(part.payload, "<f4").item()
                state.plateau = state.plateau._replace(lowest_loss=lowest)
            elif (part.number, part.wire_type) == (_LAST_EVENT, VARINT):
                state.plateau = state.plateau._replace(since=part.integer())
            elif part.number == _RUN_STATE_FIELD:
                state.run_state = bytes(part.content())
    return state


def write_solverstate(path: StrPath, state: SolverState) -> None:
    with atomic_write(path) as file:
        file.write(caffe_pb2.SolverState(iter=state.iteration).SerializeToString())
        if state.run_state:  # early, so that a file that is cut short cannot pass for Caffe's
            file.writelines(delimited_field(_RUN_STATE_FIELD, [state.run_state]))
        if state.learned_net:
            learned_net = os.fsencode(state.learned_net)
            file.writelines(delimited_field(_LEARNED_NET, [learned_net]))
        for array in state.history:
            file.writelines(delimited_field(_HISTORY, encode_blob(array)))
        last = caffe_pb2.SolverState(current_step=state.current_step)
        if state.plateau != Plateau():
            last.minimum_loss, last.iter_last_event = state.plateau
        file.write(last.SerializeToString())


def read_blob_file(path: StrPath) -> NDArray[np.float32]:
    """The array in a .binaryproto file, in its stored shape."""
    with _reading(path, _BLOB_FILE) as content:
        return decode_blob(content).data.copy()


def write_blob_file(path: StrPath, array: ArrayLike) -> None:
    with atomic_write(path) as file:
        file.writelines(encode_blob(array))


def _string(part: Field) -> str:
    return decode_name(bytes(part.content()))


@contextmanager
def _reading(path: StrPath, kind: str, content: memoryview | None = None) -> Iterator[memoryview]:
    """The bytes of a file that is of this `kind`; a WireError in the block is blamed on it."""
    name = os.fspath(path)
    content = read_whole(name, kind) if content is None else content
    try:
        found = _kind_of(content)
        if found is None:
            raise WireError(f"it has none of the contents of a {kind}")
        if found != kind:
            raise FormatError(
                f"{name!r} is a {found}, not a {kind}", fix=f"{_USES[kind]}; {_USES[found]}"
            )
        yield content
    except WireError as error:
        raise _unreadable(name, kind, bytes(content), error) from None


def _kind_of(content: memoryview) -> str | None:
    """Whether `content` is a caffemodel, a solver state or a blob; None if it is none of them.

    The files have no signature, and each parses as the others, but their fields differ.
    """
    tags = set()
    for part in read_fields(content):
        tag = (part.number, part.wire_type)
        # After its history, SSD's solver state has a float with the number of a blob's values.
        if part.number == DATA and part.wire_type != VARINT and (_HISTORY, DELIMITED) not in tags:
            return _BLOB_FILE
        tags.add(tag)
    if (_LAYER, DELIMITED) in tags:
        return _CAFFEMODEL
    # A net's field 1 is its name, where a solver state and a blob have an integer.
    if (1, VARINT) not in tags and (_V1_LAYERS, DELIMITED) in tags:
        return _CAFFEMODEL
    if (1, DELIMITED) in tags:
        return None
    if (LEGACY_SIZES[1], VARINT) in tags or (SHAPE, DELIMITED) in tags:
        return _BLOB_FILE
    return _SOLVER_STATE if (_ITER, VARINT) in tags else None


def _unreadable(name: str, kind: str, content: bytes, error: WireError) -> FormatError:
    if content.startswith(_HDF5_SIGNATURE):
        return FormatError(
            f"{name!r} is an HDF5 file, not a binary {kind}",
            fix="HDF5 weights go to Net.copy_from, and an HDF5 solver state to Solver.restore",
        )
    if content.startswith(b"\x93NUMPY"):
        return FormatError(
            f"{name!r} is a NumPy array, not a binary {kind}", fix="read it with numpy.load()"
        )
    if len(content) > 16 and is_text(content):
        return FormatError(
            f"{name!r} is a text file, such as a prototxt, not a binary {kind}",
            fix="check the order of the arguments: the prototxt comes first, then the weights",
        )
    return FormatError(
        f"the {kind} {name!r} is truncated or corrupt: {error}",
        fix=f"it has {len(content):,} bytes; compare that with the original, and copy it again",
    )

"""Opening an ONNX file, with ONNX's own checker and inliner."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from dragonlite.base.files import StrPath, read_bytes
from dragonlite.core.memory import Array
from dragonlite.errors import Error, FormatError, Origin, UnsupportedError, blaming, printable
from dragonlite.onnx.package import onnx_package
from dragonlite.onnx.reader import STANDARD_DOMAINS, can_read, nodes_in, unsupported
from dragonlite.proto import Message

OLDEST_OPSET = 7


@contextmanager
def _checking(file: str | None) -> Iterator[None]:
    """Turn the errors that the `onnx` package raises for a bad model into a `FormatError`."""
    onnx = onnx_package()
    try:
        yield
    except Error:
        raise
    except (
        DecodeError,
        onnx.checker.ValidationError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        message = f"it is no valid ONNX model: {printable(' '.join(str(error).split()))}"
        fix = "download or export it again, with its external data in its own folder"
        raise FormatError(message, origin=Origin(file), fix=fix) from None


class OnnxFile:
    """A checked ONNX model with its functions inlined, from a path or a ModelProto.

    Only a model that is read from a path can have external data.
    """

    def __init__(self, source: StrPath | Message):
        onnx = onnx_package()
        self.path = None if isinstance(source, onnx.ModelProto) else os.fspath(source)
        with _checking(self.path), blaming(Origin(self.path)):
            model: Message = (
                source
                if self.path is None
                else onnx.ModelProto.FromString(read_bytes(self.path, "ONNX model"))
            )
            self.opset = _opset_of(model)
            self._require_operators(model)
            onnx.checker.check_model(self.path or model)
            if model.functions:
                model = importlib.import_module("onnx.inliner").inline_local_functions(
                    model, convert_version=True
                )
        self.graph: Message = model.graph
        if self.graph.sparse_initializer:
            raise unsupported("a sparse initializer")

    def _require_operators(self, model: Message) -> None:
        own = {(x.domain, x.name) for x in model.functions}
        lacking = {
            ".".join(filter(None, (node.domain, node.op_type))): None
            for graph in (model.graph, *model.functions)
            for node in nodes_in(graph)
            if (node.domain, node.op_type) not in own and not can_read(node, self.opset)
        }
        if lacking:
            raise UnsupportedError(
                f"it has operators that DragonLite lacks: {printable(', '.join(sorted(lacking)))}",
                fix="export it without those, or cut it before them with onnx.utils.extract_model",
            )


def array_of(file: str | None, tensor: Message) -> Array:
    """The value of a TensorProto. Its external data, if any, must be in the folder of `file`."""
    onnx, folder = onnx_package(), os.path.realpath(os.path.dirname(file or ""))
    with _checking(file):
        if onnx.external_data_helper.uses_external_data(tensor):
            place = Path(folder, onnx.external_data_helper.ExternalDataInfo(tensor).location)
            if file is None or not place.resolve().is_relative_to(folder):
                raise ValueError(f"the data of {tensor.name!r} is outside the model's folder")
        return np.asarray(onnx.numpy_helper.to_array(tensor, folder))


def _opset_of(model: Message) -> int:
    newest = onnx_package().defs.onnx_opset_version()
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    opset: int = next(
        (x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), newest
    )
    if not OLDEST_OPSET <= opset <= newest:
        fix = "upgrade the onnx package" if opset > newest else "use onnx.version_converter"
        raise UnsupportedError(f"its opset is {opset}, not {OLDEST_OPSET} to {newest}", fix=fix)
    return opset

"""ONNX's backend interface, which its own tests and other tools drive."""

from __future__ import annotations

import importlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from dragonlite.base.recent import Recent
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, Error, UnsupportedError
from dragonlite.graph.scopes import device_scope, phase_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.importing import ImportedModel
from dragonlite.onnx.package import onnx_package
from dragonlite.onnx.types import held_in
from dragonlite.proto import Message
from dragonlite.runtime.function import Function, function

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_FUNCTIONS = 16


def _on_device(device: str) -> AbstractContextManager[object]:
    kind, _, number = device.lower().partition(":")
    return device_scope(kind, int(number or 0))


class PreparedModel:
    """A model that ONNX's backend interface runs.

    It is compiled for each set of input shapes, and for each value of an input that decides a
    shape.
    """

    def __init__(self, model: ImportedModel, device: str):
        self._model, self._device = model, device
        self._results = onnx_package().backend.base.namedtupledict(
            "Outputs", [y.name for y in model.outputs]
        )
        #: The positions of the inputs whose values are compiled in.
        self._settings: set[int] = set()
        self._functions: Recent[Hashable, Function] = Recent(_KEPT_FUNCTIONS)

    def run(self, inputs: Any, **options: Any) -> tuple[Array, ...]:
        """The outputs for `inputs`: a list of arrays, a dict of them by name, or one array."""
        ports = self._model.inputs
        if isinstance(inputs, Mapping):
            inputs = (
                [inputs.get(x.name) for x in ports]
                if inputs.keys() == {x.name for x in ports}
                else None
            )
        inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
        if inputs is None or len(inputs) != len(ports):
            raise ArgumentError(
                f"the model takes {[x.name for x in ports]}", fix="give an array for each"
            )
        arrays = [
            as_array(x, held_in(port.dtype), f"input {port.name!r}")
            for x, port in zip(inputs, ports, strict=True)
        ]
        call = self._functions.find(self._key(arrays), self._compiled, arrays)
        found = zip(call(*arrays), self._model.outputs, strict=True)
        with np.errstate(over="ignore"):
            return cast(
                tuple[Array, ...],
                self._results(*(y.astype(port.dtype, copy=False) for y, port in found)),
            )

    def _key(self, arrays: Sequence[Array]) -> Hashable:
        return tuple(
            (x.shape, x.tobytes() if index in self._settings else None)
            for index, x in enumerate(arrays)
        )

    def _compiled(self, arrays: Sequence[Array]) -> Function:
        inputs = list(map(Tensor.of, arrays))
        with phase_scope("TEST"), _on_device(self._device):
            outputs, reader = self._model.read(inputs)
            self._settings |= {
                index for index, x in enumerate(inputs) if x in reader.known.consulted
            }
            return function(inputs, outputs)


def supports_device(device: str) -> bool:
    """Whether models can run on `device`, such as "CPU", "CUDA" or "CUDA:1"."""
    try:
        with _on_device(device):
            current_backend()
    except (Error, ValueError):
        return False
    return True


def prepare(model: Message, device: str = "CPU", **options: Any) -> PreparedModel:
    """Load a ModelProto or a path for running. `options`, for other backends, are ignored."""
    importlib.import_module("onnx.backend.base")
    return PreparedModel(ImportedModel(model), device)


def is_compatible(model: Message, device: str = "CPU", **options: Any) -> bool:
    try:
        ImportedModel(model)
    except UnsupportedError:
        return False
    return supports_device(device)


def run_model(
    model: Message, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Array, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: Message,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    **options: Any,
) -> tuple[Array, ...]:
    """Run one NodeProto, of the opset `opset_version` or else the newest."""
    onnx = onnx_package()
    helper = onnx.helper
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    graph = helper.make_graph(
        [node], "node", declared, [onnx.ValueInfoProto(name=name) for name in node.output if name]
    )
    opset = helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
    model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[opset]))
    for y in model.graph.output:  # the checker wants a shape, which we do not read
        y.type.tensor_type.shape.SetInParent()
    return run_model(model, arrays, device)

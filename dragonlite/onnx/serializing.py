"""From a written graph to the bytes of an ONNX file."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dragonlite.core.sizes import Dim, Shape
from dragonlite.errors import ExportError
from dragonlite.onnx.graph import OnnxGraph, OnnxNode, OnnxValue
from dragonlite.onnx.package import onnx_package

# The first versions that have bitwise operators and a scatter that keeps the maximum.
OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def serialized(
    body: OnnxGraph, title: str, shapes: Sequence[Shape], symbols: Mapping[Dim, str]
) -> bytes:
    """The bytes of an ONNX file for `body`, whose inputs and outputs keep their names.

    `shapes` are those of the inputs and then of the outputs.
    """
    onnx, ends = onnx_package(), body.inputs + body.outputs
    constants = dict.fromkeys(x for node in body.nodes for x in node.reads() if x.array is not None)
    if sum(x.array.nbytes for x in constants if x.array is not None) > _MOST_BYTES:
        message = "the weights take over 2 GB, which is more than one ONNX file holds"
        raise ExportError(message, fix="export the net in parts, by naming outputs")
    declared = {
        x: [dim if isinstance(dim, int) else symbols.get(dim) for dim in shape]
        for x, shape in zip(ends, shapes, strict=True)
    }
    printer = _Printer(onnx, declared)
    # Tools that train an ONNX model treat its initializers as weights, so the float constants of
    # formulas are written as Constant nodes instead.
    fixed = [
        x
        for x in constants
        if x.name == "constant" and x.dtype.kind == "f" and x.array is not None and x.array.ndim
    ]
    nodes = [
        OnnxNode("Constant", [], [x], {"value": onnx.numpy_helper.from_array(x.array)})
        for x in fixed
    ]
    graph = printer.graph(replace(body, nodes=nodes + body.nodes), title or "graph")
    graph.initializer.extend(
        onnx.numpy_helper.from_array(x.array, printer.name(x)) for x in constants if x not in fixed
    )
    model = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="DragonLite",
    )
    return bytes(model.SerializeToString())


class _Printer:
    """Turns a graph into ONNX's protobuf messages, giving each value a distinct name."""

    def __init__(self, onnx: Any, shapes: Mapping[OnnxValue, Sequence[int | str | None]]):
        self._helper, self._shapes = onnx.helper, shapes
        self._names: dict[OnnxValue, str] = {}
        self._taken: set[str] = set()
        self._counts: dict[str, itertools.count[int]] = {}
        for x in shapes:
            self.name(x)

    def name(self, x: OnnxValue) -> str:
        if x not in self._names:
            name, numbers = x.name, self._counts.setdefault(x.name, itertools.count(1))
            while name in self._taken:
                name = f"{x.name}_{next(numbers)}"
            self._taken.add(name)
            self._names[x] = name
        return self._names[x]

    def graph(self, body: OnnxGraph, title: str) -> Any:
        inputs, outputs = ([self._info(x) for x in xs] for xs in (body.inputs, body.outputs))
        return self._helper.make_graph([self._node(x) for x in body.nodes], title, inputs, outputs)

    def _info(self, x: OnnxValue) -> Any:
        shape = self._shapes.get(x, () if x.name in ("turn", "going") else None)
        return self._helper.make_tensor_value_info(self.name(x), self._attribute(x.dtype), shape)

    def _node(self, node: OnnxNode) -> Any:
        inputs, outputs = ([self.name(x) for x in xs] for xs in (node.inputs, node.outputs))
        attributes = {name: self._attribute(x) for name, x in node.attributes.items()}
        return self._helper.make_node(node.kind, inputs, outputs, outputs[0], **attributes)

    def _attribute(self, value: object) -> object:
        if isinstance(value, np.dtype):
            return self._helper.np_dtype_to_tensor_dtype(value)
        return self.graph(value, "body") if isinstance(value, OnnxGraph) else value

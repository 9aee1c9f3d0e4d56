"""`load`, which reads an ONNX file as a model."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dragonlite.base.files import StrPath
from dragonlite.core.dtypes import DType, is_float
from dragonlite.core.sizes import Dim, symbol
from dragonlite.errors import DTypeError, GraphError, Origin, ShapeError, blaming
from dragonlite.graph.deferred import call_for_several, tensors_in
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.requirements import collect_requirements, require_equal, require_same_shape
from dragonlite.graph.scopes import current_origin, phase_scope
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.tracing import as_tensors
from dragonlite.nn.model import Entry, Model
from dragonlite.onnx import rules  # noqa: F401
from dragonlite.onnx.files import OnnxFile, array_of
from dragonlite.onnx.reader import Reader, nodes_in, schema_of, unsupported
from dragonlite.onnx.types import dtype_of, held_in
from dragonlite.onnx.values import as_literal
from dragonlite.proto import Message
from dragonlite.runtime.function import Function, function

#: Operators whose inputs from this position on are never trained, though ONNX does not say so.
_FIRST_FIXED = {
    "QuantizeLinear": 1,
    "DequantizeLinear": 0,
    "QLinearConv": 0,
    "QLinearMatMul": 0,
    "Upsample": 1,
    "Resize": 1,
    "NonMaxSuppression": 2,
    "Range": 0,
    "OneHot": 1,
    "Clip": 1,
}


class Port(NamedTuple):
    """An input or an output, as the file declares it. A size that varies is its name, or None."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


def _port(info: Message) -> Port:
    if not info.type.HasField("tensor_type"):
        raise unsupported(f"{info.name!r}, an input or output that is no tensor,")
    kind = info.type.tensor_type
    held_in(dtype := dtype_of(kind.elem_type))
    dims = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in kind.shape.dim
    )
    return Port(info.name, dtype, tuple(dims) if kind.HasField("shape") else None)


def _roles(file: OnnxFile) -> tuple[set[str], set[str]]:
    """The names of the values that may be weights, and of BatchNormalization's statistics.

    A value may be a weight if it is an output, or if some node has a gradient for it.
    """
    data, statistics = {y.name for y in file.graph.output}, set[str]()
    for node in nodes_in(file.graph):
        formals = schema_of(node, file.opset).inputs
        for index, name in enumerate(node.input[: _FIRST_FIXED.get(node.op_type)]):
            if (
                formals[min(index, len(formals) - 1)].differentiation_category.name
                != "NonDifferentiable"
            ):
                data.add(name)
        statistics.update(node.input[3:] if node.op_type == "BatchNormalization" else ())
    return data, statistics


class ImportedModel(Model):
    """An ONNX graph. Call it on a tensor for each of `inputs`, in order or by name."""

    def __init__(self, source: StrPath | Message):
        file = OnnxFile(source)
        graph, (data, statistics) = file.graph, _roles(file)
        self._file, self._opset, self._title = file.path, file.opset, graph.name
        self._nodes = [copy.copy(node) for node in graph.node]  # so that the file's weights can go
        #: Each initializer, and the type that it has in the file.
        self._held: dict[str, tuple[Tensor, DType]] = {}
        with blaming(Origin(file.path)):
            for proto in graph.initializer:
                values = array_of(file.path, proto)
                dtype, values = values.dtype, values.astype(held_in(values.dtype), copy=False)
                # Exporters store their formulas' numbers, and their masks, as initializers too.
                if (
                    is_float(values.dtype)
                    and values.ndim
                    and proto.name in data
                    and np.isfinite(values).all()
                ):
                    x = Tensor.of(values)
                    x.name = proto.name
                    x.is_variable = True
                    x.trainable = proto.name not in statistics
                else:
                    x = as_literal(values, values.dtype)
                self._held[proto.name] = x, dtype
            self.inputs = [_port(x) for x in graph.input if x.name not in self._held]
            self.outputs = list(map(_port, graph.output))
        # A trial reading reports unsupported features at load time. Errors in shapes are left for
        # the call, whose inputs may have other sizes.
        with suppress(ShapeError, GraphError):
            if all(x.spec for x in self.declared_inputs().values()):
                self.read(list(self.declared_inputs().values()))

    def declared_inputs(self) -> dict[str, Tensor]:
        """New tensors with the shapes and types of `inputs`, as `function` takes them."""
        symbols: dict[str, Dim] = {}

        def size(dim: int | str | None, axis: int) -> Dim:
            if isinstance(dim, int):
                return dim
            fresh = symbol(dim or f"size {axis}", 64 if axis else 1)
            return symbols.setdefault(dim, fresh) if dim else fresh

        found = {}
        for name, dtype, shape in self.inputs:
            if shape is None:
                found[name] = Tensor(dtype=held_in(dtype))
            else:
                found[name] = Tensor.leaf(
                    tuple(map(size, shape, itertools.count())), held_in(dtype)
                )
                found[name].name = name
        return found

    def build(self, /, *inputs: Any, **named: Any) -> Any:
        names = [x.name for x in self.inputs]
        if len(inputs) > len(names) or sorted(named) != sorted(names[len(inputs) :]):
            message = (
                f"the model takes ({', '.join(names)}), got "
                f"{len(inputs)} arguments and {list(named)}"
            )
            raise DTypeError(message, origin=current_origin(), fix="give each once")
        given = as_tensors([*inputs, *(named[name] for name in names[len(inputs) :])])
        outputs = call_for_several(len(self.outputs), lambda xs: self.read(xs)[0], given)
        return outputs if outputs[1:] else outputs[0]

    def read(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Reader]:
        """The outputs for inputs of known shapes, and the reader that built them."""
        reader = Reader(self._file, functools.partial(array_of, self._file))
        scope = {
            name: reader.marked(x if x.is_variable else reader.known.declare(x), dtype)
            for name, (x, dtype) in self._held.items()
        }
        with collect_requirements() as postponed, blaming(Origin(self._file)):
            for port, x in zip(self.inputs, inputs, strict=True):
                scope[port.name] = reader.marked(_fitted(x, port), port.dtype)
            reader.run(self._nodes, scope, self._opset)
        outputs = [Identity()(scope[y.name].astype(held_in(y.dtype))) for y in self.outputs]
        for y in outputs:
            y.requirements = tuple(postponed)
        return outputs, reader

    def _kind(self) -> str:
        return f"ONNX model {self._title!r}"

    def _own_state(self) -> dict[str, Tensor]:
        return {name: x for name, (x, _) in self._held.items() if x.is_variable}

    def _entries(self) -> dict[str, Entry]:
        return {name: Entry(x) for name, x in self._own_state().items()}


def _fitted(x: Tensor, port: Port) -> Tensor:
    """`x` in the dtype of the model's input `port`, and required to have its shape."""
    dtype = held_in(port.dtype)
    if is_float(x.dtype) and not is_float(dtype):
        raise DTypeError(
            f"input {port.name!r} is {port.dtype}, not {x.dtype}",
            fix=f"declare it with dtype='{dtype}'",
        )
    if port.shape is not None:
        message = (
            f"input {port.name!r} has shape {port.shape}".replace("{", "{{").replace("}", "}}")
            + ", not {}"
        )
        fix = "give that shape, or export the model with dynamic axes"
        require_equal(x.ndim, len(port.shape), message, x.shape, fix=fix)
        pairs = zip(port.shape, x.shape, strict=True)
        shape = tuple(stated if isinstance(stated, int) else dim for stated, dim in pairs)
        require_same_shape(x.shape, shape, message, x.shape, fix=fix)
        x = x if shape == x.shape else StandIn(shape, True)(x)
    return x.astype(dtype)


def as_function(model: ImportedModel, inputs: Mapping[str, Tensor] | None = None) -> Function:
    """A function that runs the model for inference, with inputs and outputs by name."""
    inputs = model.declared_inputs() if inputs is None else inputs
    with phase_scope("TEST"):
        outputs = tensors_in(model(*inputs.values()))
        return function(
            inputs, {port.name: y for port, y in zip(model.outputs, outputs, strict=True)}
        )


def load(path: StrPath) -> ImportedModel:
    """The model in an ONNX file. Its initializers are its parameters, under their own names."""
    return ImportedModel(path)

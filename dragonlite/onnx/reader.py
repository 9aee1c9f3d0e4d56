"""Walks an ONNX graph, and lets each node's rule build our operators."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dragonlite.core.dtypes import INT64, DType
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim
from dragonlite.errors import Error, FormatError, Origin, ShapeError, UnsupportedError, blaming
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.package import onnx_package
from dragonlite.onnx.types import converted, held_in
from dragonlite.onnx.values import KnownValues, as_literal, pinned
from dragonlite.ops.array import full
from dragonlite.proto import Message

#: A tensor; or, for an ONNX sequence, a list of them.
Value: TypeAlias = Any
#: `rule(node, *inputs, **attributes)` gives the outputs, or None to leave it to ONNX's function.
ImportRule: TypeAlias = Callable[..., Any]
_RULES: dict[str, ImportRule] = {}
STANDARD_DOMAINS = ("", "ai.onnx")


def reads(*kinds: str) -> Callable[[ImportRule], ImportRule]:
    """Register a function as the import rule of these ONNX operators."""

    def register(function: ImportRule) -> ImportRule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def schema_of(node: Message, opset: int) -> Any:
    """ONNX's schema for the node's operator, or None if that is not in the standard."""
    definitions = onnx_package().defs
    if node.domain not in STANDARD_DOMAINS or not definitions.has(node.op_type, opset):
        return None
    return definitions.get_schema(node.op_type, opset)


def can_read(node: Message, opset: int) -> bool:
    schema = schema_of(node, opset)
    return schema is not None and bool(
        node.op_type in _RULES or schema.has_function or schema.has_context_dependent_function
    )


def nodes_in(graph: Message) -> Iterator[Message]:
    """The nodes of a graph or a function, including those of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported", fix="export the model without it")


class Reader:
    """The state of one import of an ONNX graph. `array_of` gives the value of a TensorProto."""

    def __init__(self, file: str | None, array_of: Callable[[Message], Array]):
        self._file, self.array_of = file, array_of
        self.known = KnownValues()
        #: ONNX's type for each tensor whose own dtype is wider.
        self._narrow: dict[Tensor, DType] = {}
        #: Each node of the main graph that has been read, with its outputs.
        self.trail: list[tuple[Origin, list[Value]]] = []

    def type_of(self, x: Tensor) -> DType:
        """The ONNX type of `x`, which may be narrower than the dtype that holds it."""
        return self._narrow.get(x, x.dtype)

    def marked(self, x: Tensor, dtype: DType) -> Tensor:
        """`x`, recorded as having the ONNX type `dtype`. Its values must already fit that."""
        if self.type_of(x) != dtype:
            x = Identity()(x)
            self._narrow[x] = dtype
        return x

    def typed(self, x: Tensor, dtype: DType) -> Tensor:
        """`x` cast to the ONNX type `dtype`."""
        return x if self.type_of(x) == dtype else self.marked(converted(x, dtype), dtype)

    def constant(self, values: Array) -> Tensor:
        return self.marked(
            self.known.declare(as_literal(values, held_in(values.dtype))), values.dtype
        )

    def run(
        self,
        nodes: Iterable[Message],
        scope: MutableMapping[str, Value],
        opset: int,
        outer: Origin | None = None,
    ) -> None:
        """Add each node's outputs to `scope`. Errors name the node, or else the `outer` one."""
        for proto in nodes:
            name = proto.name or next(iter(proto.output), "")
            origin = outer or Origin(self._file, layer=name, layer_type=proto.op_type)
            with origin_scope(origin), blaming(origin):
                inputs = [scope[name] if name else None for name in proto.input]
                try:
                    outputs = Node(self, proto, scope, opset, origin).results(inputs)
                except Error:
                    raise
                # The checker looks at neither ranks nor the lengths of attributes.
                except (
                    ArithmeticError,
                    AttributeError,
                    LookupError,
                    TypeError,
                    ValueError,
                ) as error:
                    message = f"its inputs and attributes do not fit each other ({error})"
                    raise FormatError(message, fix="run onnx.checker with full_check") from error
            scope.update(zip(proto.output, outputs, strict=False))
            if outer is None:
                self.trail.append((origin, outputs))


class Node:
    """An ONNX node, as its rule sees it."""

    def __init__(
        self,
        reader: Reader,
        proto: Message,
        scope: MutableMapping[str, Value],
        opset: int,
        origin: Origin,
    ):
        if not can_read(proto, opset):
            raise unsupported(f"the operator {proto.op_type}")
        self._reader, self._proto, self._scope = reader, proto, scope
        self._opset, self._origin, self._schema = opset, origin, schema_of(proto, opset)
        self.kind: str = proto.op_type
        #: The opset in which the operator last changed.
        self.version: int = self._schema.since_version
        #: How many outputs the graph asks for.
        self.count = max((index for index, name in enumerate(proto.output, 1) if name), default=0)
        self.known = reader.known
        self.type_of = reader.type_of
        self.typed = reader.typed
        self.marked = reader.marked
        self.constant = reader.constant

    def dims(self, x: Tensor | Sequence[int] | int) -> list[Dim]:
        """The elements of a setting such as a shape, which may be symbolic sizes.

        Older opsets give a setting as an attribute, and newer ones as an input, so `x` may be
        either.
        """
        return list(np.ravel(self.known.setting(x) if isinstance(x, Tensor) else x).tolist())

    def numbers(self, x: Tensor | Sequence[float] | float) -> list[Any]:
        """The elements of a setting as numbers. Symbolic sizes are fixed at their values now."""
        return list(
            np.ravel(pinned(self.known.setting(x)) if isinstance(x, Tensor) else x).tolist()
        )

    def number(self, x: Tensor | float) -> Any:
        if len(found := self.numbers(x)) != 1:
            raise ShapeError(f"it needs one number, not {found}")
        return found[0]

    def fixed_size(self, dim: Dim) -> int:
        """`dim` as a number. If it is symbolic, the graph then accepts only its present value."""
        return int(self.number(full(dim, (), INT64)))

    def captured(self, body: Message) -> dict[str, Tensor]:
        """The tensors that a subgraph reads from outer scopes, other than constants."""
        names = [
            *(name for node in nodes_in(body) for name in node.input),
            *(y.name for y in body.output),
        ]
        found = {name: x for name in names if isinstance(x := self._scope.get(name), Tensor)}
        literals = {name: self.known.literal(x) for name, x in found.items()}
        return {name: found[name] for name, x in literals.items() if x is None or x.dtype == object}

    def call(
        self, body: Message, inputs: Sequence[Value], captured: Mapping[str, Tensor] | None = None
    ) -> list[Value]:
        """The outputs of a subgraph. `captured` stands for what it reads from outside."""
        own = {x.name: self.constant(self._reader.array_of(x)) for x in body.initializer}
        own |= {
            name: self.marked(x, self.type_of(self._scope[name]))
            for name, x in (captured or {}).items()
        }
        if len(inputs) != len(body.input):
            raise FormatError(f"its body takes {len(body.input)} inputs, not {len(inputs)}")
        own |= {info.name: x for info, x in zip(body.input, inputs, strict=True)}
        scope = ChainMap(own, self._scope)
        self._reader.run(body.node, scope, self._opset, self._origin)
        return [scope[y.name] for y in body.output]

    def results(self, inputs: list[Value]) -> list[Value]:
        """The node's outputs, from its import rule or else from ONNX's function for it."""
        found = None
        if rule := _RULES.get(self.kind):
            options = dict(map(self._attribute, self._proto.attribute))
            try:
                call = _signature(rule).bind(self, *inputs, **options)
            except TypeError as error:
                raise unsupported(f"this form of {self.kind} ({error})") from None
            found = rule(*call.args, **call.kwargs)
        if found is None:
            found = self._by_function(inputs)
        outputs = [found] if isinstance(found, Tensor) else list(found)
        if len(outputs) < self.count:
            raise unsupported(f"output {len(outputs) + 1} of {self.kind}")
        # An output has the type of the inputs that share its letter in the schema.
        types = {
            formal.type_str: self.type_of(x)
            for formal, x in zip(self._schema.inputs, inputs, strict=False)
            if isinstance(x, Tensor) and formal.is_homogeneous
        }
        for index, y in enumerate(outputs[: self.count]):
            if isinstance(y, Tensor):
                letter = self._schema.outputs[min(index, len(self._schema.outputs) - 1)].type_str
                y = self.typed(y, dtype := types.get(letter, self.type_of(y)))
                outputs[index] = self.marked(self.known.folded(y), dtype)
        return outputs[: self.count]

    def _attribute(self, proto: Message) -> tuple[str, Any]:
        def plain(x: Any) -> Any:
            return x.decode(errors="replace") if isinstance(x, bytes) else x

        value = (
            self._reader.array_of(proto.t)
            if proto.HasField("t")
            else onnx_package().helper.get_attribute_value(proto)
        )
        name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", proto.name)
        return name, list(map(plain, value)) if isinstance(value, list) else plain(value)

    def _by_function(self, inputs: list[Value]) -> list[Value]:
        """The node's outputs, from ONNX's definition of the operator in terms of others."""
        onnx, schema = onnx_package(), self._schema
        versions = schema.all_function_opset_versions
        if not versions:
            raise unsupported(f"this form of {self.kind}")
        version = max((x for x in versions if x <= self._opset), default=versions[0])
        if version in schema.function_opset_versions:
            content = schema.get_function_with_opset_version(version)
        else:
            types = [self._type_proto(x).SerializeToString() for x in inputs]
            content = schema.get_context_dependent_function_with_opset_version(
                version, self._proto.SerializeToString(), types
            )
        function = onnx.FunctionProto.FromString(content)
        if not function.node:
            raise unsupported(f"this form of {self.kind}")
        given = {
            name: x.default_value for name, x in schema.attributes.items() if x.default_value.type
        }
        given |= {x.name: x for x in self._proto.attribute}
        for node in nodes_in(function):
            for attribute in [x for x in node.attribute if x.ref_attr_name]:
                if (value := given.get(attribute.ref_attr_name)) is None:
                    node.attribute.remove(attribute)
                else:
                    name = attribute.name
                    attribute.CopyFrom(value)
                    attribute.name = name
        scope = dict(itertools.zip_longest(function.input, inputs))
        opset = next(
            (x.version for x in function.opset_import if x.domain in STANDARD_DOMAINS), version
        )
        self._reader.run(function.node, scope, opset, self._origin)
        return [scope.get(name) for name in function.output]

    def _type_proto(self, x: Value) -> Message:
        onnx = onnx_package()
        if not isinstance(x, Tensor):
            return onnx.TypeProto()
        shape = [dim if isinstance(dim, int) else None for dim in x.shape]
        return onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(self.type_of(x)), shape
        )


_signature = functools.cache(inspect.signature)

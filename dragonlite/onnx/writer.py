"""Walks a graph of our operators, folding constants, and lets each one's rule add ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonlite.core.sizes import Shape, Sizes, UnboundSymbol, constant_shape
from dragonlite.errors import ExportError, blaming
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Item, MultipleResults
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.elementwise import Elementwise
from dragonlite.graph.primitives.quantization import FakeQuantizeWeights
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.primitives.views import Broadcast, Full
from dragonlite.graph.requirements import Requirement
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.onnx.graph import GraphBuilder, OnnxValue
from dragonlite.onnx.sizes import SizeBuilder, is_fixed

#: Folding these would fix what must vary, or make the file larger.
_NEVER_FOLDED = (HostOp, MultipleResults, RandomUniform, Full, Broadcast, FakeQuantizeWeights)


class Written(NamedTuple):
    """The ONNX value of a tensor, which may still lack the repeats of a broadcast.

    ONNX's arithmetic broadcasts by itself, so a value is expanded only when a rule needs all of it.
    """

    value: OnnxValue
    #: The axes that `value` has yet to be repeated along.
    short: frozenset[int] = frozenset()


#: `rule(writer, op, node, *its inputs)` gives the node's value, or a dict of its items' values.
OnnxRule = Callable[..., Any]
_RULES: dict[type[Op], OnnxRule] = {}


def rule(*kinds: type[Op]) -> Callable[[OnnxRule], OnnxRule]:
    """Register a function as the ONNX rule of these operators and their subclasses."""

    def register(function: OnnxRule) -> OnnxRule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def rule_for(op: Op) -> OnnxRule | None:
    return next((_RULES[kind] for kind in type(op).__mro__ if kind in _RULES), None)


class Writer(GraphBuilder):
    """Writes a graph of our operators as ONNX nodes."""

    def __init__(self, inputs: Mapping[Tensor, OnnxValue], requirements: Iterable[Requirement]):
        super().__init__(list(inputs.values()))
        self.sizes = SizeBuilder(self, requirements)
        self.written = {x: Written(value) for x, value in inputs.items()}
        #: For each node with several results: the used ones by index, with their values later.
        self.items: dict[Tensor, dict[int, Any]] = {}
        for x, value in inputs.items():
            self.sizes.learn(value, x.shape)

    def __getitem__(self, x: Tensor) -> OnnxValue:
        """The value of `x`, at its whole shape."""
        value, short = self.written[x]
        if not short:
            return value
        if value.array is not None and is_fixed(x.shape):
            whole = np.broadcast_to(value.array, constant_shape(x.shape))
            return self.constant(whole, x.dtype, value.name)
        dims = [dim if axis in short else 1 for axis, dim in enumerate(x.shape)]
        return self.add("Expand", value, self.sizes.vector(dims))

    def reshape(self, x: OnnxValue, shape: Shape) -> OnnxValue:
        varying = [dim for dim in shape if not isinstance(dim, int)]
        if len(varying) <= 1 and 0 not in shape:
            return self.add("Reshape", x, [dim if isinstance(dim, int) else -1 for dim in shape])
        return self.add("Reshape", x, self.sizes.vector(shape), allowzero=1)

    def write(self, roots: Sequence[Tensor]) -> list[OnnxValue]:
        nodes = [x for x in ancestors(roots, self.written) if x not in self.written]
        for node in nodes:
            if isinstance(node.op, Item):
                self.items.setdefault(node.inputs[0], {})[node.op.index] = None
        for node in nodes:
            self.label = (node.origin and node.origin.layer) or ""
            with blaming(node.origin):
                self._write(node)
        return [self[root] for root in roots]

    def _write(self, node: Tensor) -> None:
        op = node.op
        if op is None:
            assert node.storage is not None
            name = node.name or ("variable" if node.is_variable else "")
            value = self.constant(node.storage.read().copy(), node.dtype, name)
            self.written[node] = Written(value)
            return
        if isinstance(op, Item):
            self.written[node] = Written(self.items[node.inputs[0]][op.index])
            return
        found: Any = self._folded(op, node)
        if found is None:
            if (function := rule_for(op)) is None:
                message = f"the operator {type(op).__name__} has no ONNX form"
                raise ExportError(message, fix="export outputs that do not depend on it")
            found = function(self, op, node, *node.inputs)
        if isinstance(op, MultipleResults):
            self.items[node] = found
        elif isinstance(found, Written):
            self.written[node] = found
        else:
            self.written[node] = Written(found, self._short_axes(node))
            if isinstance(op, HostOp | StandIn):
                self.sizes.learn(found, node.shape)

    def _short_axes(self, node: Tensor) -> frozenset[int]:
        if not isinstance(node.op, Elementwise):
            return frozenset()
        return frozenset.intersection(*(self.written[x].short for x in node.inputs))

    def _folded(self, op: Op, node: Tensor) -> OnnxValue | None:
        """The result of `node` as a constant, or None if it is not one."""
        if isinstance(op, _NEVER_FOLDED):
            return None
        values = [self.written[x].value for x in node.inputs]
        if any(value.array is None for value in values):
            return None
        if not isinstance(op, Elementwise):
            if not all(is_fixed(x.shape) for x in (node, *node.inputs)):
                return None
            values = [self[x] for x in node.inputs]
        try:
            op = op.with_sizes(Sizes({}))
        except UnboundSymbol:
            return None
        with np.errstate(all="ignore"):
            array = op.reference(*(value.array for value in values))
        name = next((value.name for value in values if value.name != "constant"), "")
        return self.constant(array, node.dtype, name)

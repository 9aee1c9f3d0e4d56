"""An ONNX graph while it is being written. It needs no `onnx` package."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dragonlite.core.dtypes import BOOL, INT64, DType
from dragonlite.core.memory import Array

# Constants up to this many elements are shared by value.
_SMALL = 16


@dataclass(eq=False)
class Value:
    """Names are made distinct only when the file is written."""

    name: str
    dtype: DType
    #: For a constant.
    array: Array | None = None


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    attributes: dict[str, Any]

    def bodies(self) -> Iterator[Body]:
        return (x for x in self.attributes.values() if isinstance(x, Body))

    def reads(self) -> Iterator[Value]:
        """Its inputs, and what its bodies read."""
        yield from self.inputs
        for body in self.bodies():
            yield from body.outputs
            for node in body.nodes:
                yield from node.reads()


@dataclass(eq=False)
class Body:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                for body in node.bodies():
                    body.prune()
                needed.update(node.reads())
                kept.append(node)
        self.nodes = kept[::-1]


class Graph:
    def __init__(self, inputs: Sequence[Value]):
        self.body = Body(list(inputs))
        #: The layer whose nodes are being added.
        self.label = ""
        #: What has been computed already, in this body or around it.
        self.known: ChainMap[Hashable, Any] = ChainMap()

    def constant(self, value: Any, dtype: DTypeLike = INT64, name: str = "") -> Value:
        array = np.asarray(value, dtype)
        made = Value(name or "constant", array.dtype, array)
        if name or array.size > _SMALL:
            return made
        found: Value = self.known.setdefault((array.dtype, array.shape, array.tobytes()), made)
        return found

    def several(
        self, kind: str, inputs: Sequence[Value], dtypes: Sequence[DType], **attributes: Any
    ) -> list[Value]:
        key = kind, *inputs, *dtypes, *attributes.items()
        if key not in self.known:
            name = f"{self.label}/{kind}" if self.label else kind
            self.known[key] = [Value(name, dtype) for dtype in dtypes]
            self.body.nodes.append(Node(kind, list(inputs), self.known[key], attributes))
        return list(self.known[key])

    def add(
        self, kind: str, *inputs: Value | Any, dtype: DType | None = None, **attributes: Any
    ) -> Value:
        """One node, whose result has the first input's type unless `dtype` is given.

        Among the inputs, a number takes that type too, and a list is int64.
        """
        like = next(x.dtype for x in inputs if isinstance(x, Value))
        values = [
            x if isinstance(x, Value) else self.constant(x, INT64 if np.ndim(x) else like)
            for x in inputs
        ]
        return self.several(kind, values, [like if dtype is None else dtype], **attributes)[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if x.array is not None:
            return self.constant(x.array.astype(dtype), dtype)
        return self.add("Cast", x, dtype=dtype, to=dtype)

    def test(self, relation: str, a: Value | Any, b: Value | Any) -> Value:
        return self.add(relation, a, b, dtype=BOOL)

    def where(self, condition: Value, a: Value, b: Value | float) -> Value:
        other = b if isinstance(b, Value) else self.constant(b, a.dtype)
        return self.add("Where", condition, a, other, dtype=a.dtype)

    def loop(
        self,
        count: Value,
        states: Sequence[Value],
        step: Callable[..., tuple[list[Value], list[Value]]],
    ) -> list[Value]:
        """Stacks what `step(turn, *states)` gives beside the next states, over `count` turns."""
        turn, going = Value("turn", INT64), Value("going", BOOL)
        carried = [Value("state", x.dtype) for x in states]
        outer, label, self.known = self.body, self.label, self.known.new_child()
        body = self.body = Body([turn, going, *carried])
        following, stacked = step(turn, *carried)
        for x in (going, *following, *stacked):  # each output needs a node of the body's own
            body.outputs.append(Value("next", x.dtype))
            body.nodes.append(Node("Identity", [x], body.outputs[-1:], {}))
        self.body, self.label, self.known = outer, label, self.known.parents
        inputs = [self.add("Squeeze", count), self.constant(True, BOOL), *states]
        results = self.several("Loop", inputs, [x.dtype for x in body.outputs[1:]], body=body)
        return results[len(states) :]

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
# A loop with a fixed count up to this is written out, since OpenCV has no Loop.
_MOST_UNROLLED = 128


@dataclass(eq=False)
class OnnxValue:
    """A value in an ONNX graph. Names are made distinct only when the file is written."""

    name: str
    dtype: DType
    #: The contents of a constant.
    array: Array | None = None


#: What one iteration of a loop gives: the next states, and the values to stack.
StepResults = tuple[list[OnnxValue], list[OnnxValue]]
_Step = Callable[..., StepResults]


@dataclass(eq=False)
class OnnxNode:
    """One ONNX operator, such as "Conv", with its inputs, outputs and attributes."""

    kind: str
    inputs: list[OnnxValue]
    outputs: list[OnnxValue]
    attributes: dict[str, Any]

    def bodies(self) -> Iterator[OnnxGraph]:
        return (x for x in self.attributes.values() if isinstance(x, OnnxGraph))

    def reads(self) -> Iterator[OnnxValue]:
        """The values that this node reads: its inputs, and what its subgraphs read."""
        yield from self.inputs
        for body in self.bodies():
            yield from body.outputs
            for node in body.nodes:
                yield from node.reads()


@dataclass(eq=False)
class OnnxGraph:
    """The nodes of the main graph, or of a loop's subgraph."""

    inputs: list[OnnxValue]
    nodes: list[OnnxNode] = field(default_factory=list)
    outputs: list[OnnxValue] = field(default_factory=list)

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                for body in node.bodies():
                    body.prune()
                needed.update(node.reads())
                kept.append(node)
        self.nodes = kept[::-1]


class GraphBuilder:
    """Adds nodes to an ONNX graph, and merges those that are equal."""

    def __init__(self, inputs: Sequence[OnnxValue]):
        self.body = OnnxGraph(list(inputs))
        #: The layer whose nodes are being added.
        self.label = ""
        #: What has been computed already, in this body or around it.
        self.known: ChainMap[Hashable, Any] = ChainMap()

    def constant(self, value: Any, dtype: DTypeLike = INT64, name: str = "") -> OnnxValue:
        """A constant value. Small ones with no name are shared."""
        array = np.asarray(value, dtype)
        made = OnnxValue(name or "constant", array.dtype, array)
        if name or array.size > _SMALL:
            return made
        found: OnnxValue = self.known.setdefault((array.dtype, array.shape, array.tobytes()), made)
        return found

    def several(
        self, kind: str, inputs: Sequence[OnnxValue], dtypes: Sequence[DType], **attributes: Any
    ) -> list[OnnxValue]:
        """Add a node with a result for each of `dtypes`, and return those results."""
        key = kind, *inputs, *dtypes, *attributes.items()
        if key not in self.known:
            name = f"{self.label}/{kind}" if self.label else kind
            self.known[key] = [OnnxValue(name, dtype) for dtype in dtypes]
            self.body.nodes.append(OnnxNode(kind, list(inputs), self.known[key], attributes))
        return list(self.known[key])

    def add(
        self, kind: str, *inputs: OnnxValue | Any, dtype: DType | None = None, **attributes: Any
    ) -> OnnxValue:
        """Add a node with one result, which has the first input's dtype unless `dtype` is given.

        Among the inputs, a number takes the first input's dtype too, and a list is int64.
        """
        like = next(x.dtype for x in inputs if isinstance(x, OnnxValue))
        values = [
            x if isinstance(x, OnnxValue) else self.constant(x, INT64 if np.ndim(x) else like)
            for x in inputs
        ]
        return self.several(kind, values, [like if dtype is None else dtype], **attributes)[0]

    def cast(self, x: OnnxValue, dtype: DType) -> OnnxValue:
        if x.dtype == dtype:
            return x
        if x.array is not None:
            return self.constant(x.array.astype(dtype), dtype)
        return self.add("Cast", x, dtype=dtype, to=dtype)

    def test(self, relation: str, a: OnnxValue | Any, b: OnnxValue | Any) -> OnnxValue:
        """Add a comparison, such as "Less", whose result is boolean."""
        return self.add(relation, a, b, dtype=BOOL)

    def where(self, condition: OnnxValue, a: OnnxValue, b: OnnxValue | float) -> OnnxValue:
        other = b if isinstance(b, OnnxValue) else self.constant(b, a.dtype)
        return self.add("Where", condition, a, other, dtype=a.dtype)

    def flip(self, x: OnnxValue, axis: int) -> OnnxValue:
        return self.add("Slice", x, [-1], [-(2**63)], [axis], [-1])

    def loop(
        self,
        count: OnnxValue,
        states: Sequence[OnnxValue],
        step: _Step,
    ) -> list[OnnxValue]:
        """Add a Loop of `count` iterations, and return its stacked outputs.

        `step(iteration, *states)` builds the body, and gives the next states and the values to
        stack.
        """
        if count.array is not None and 0 < count.array.item() <= _MOST_UNROLLED:
            return self._unrolled(count.array.item(), states, step)
        turn, going = OnnxValue("turn", INT64), OnnxValue("going", BOOL)
        carried = [OnnxValue("state", x.dtype) for x in states]
        outer, label, self.known = self.body, self.label, self.known.new_child()
        body = self.body = OnnxGraph([turn, going, *carried])
        following, stacked = step(turn, *carried)
        for x in (going, *following, *stacked):  # each output needs a node of the body's own
            body.outputs.append(OnnxValue("next", x.dtype))
            body.nodes.append(OnnxNode("Identity", [x], body.outputs[-1:], {}))
        self.body, self.label, self.known = outer, label, self.known.parents
        inputs = [self.add("Squeeze", count), self.constant(True, BOOL), *states]
        results = self.several("Loop", inputs, [x.dtype for x in body.outputs[1:]], body=body)
        return results[len(states) :]

    def _unrolled(self, count: int, states: Sequence[OnnxValue], step: _Step) -> list[OnnxValue]:
        rows = []
        for turn in range(count):
            states, stacked = step(self.constant(turn), *states)
            rows.append([self.add("Unsqueeze", x, [0]) for x in stacked])
        return [self.add("Concat", *column, axis=0) for column in zip(*rows, strict=True)]

"""ONNX's sequences and optional values.

They are read as Python's lists and None, so nothing of them is left in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, INT64
from dragonlite.errors import BadIndexError
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.reader import Node, Value, reads
from dragonlite.ops.array import full
from dragonlite.proto import Message


def _position(n: Node, items: Sequence[Tensor], position: Tensor | None, spare: int = 0) -> int:
    place: int = len(items) + spare - 1 if position is None else n.number(position)
    if not -len(items) <= place < len(items) + spare:
        raise BadIndexError(f"a sequence of {len(items)} has no position {place}")
    return place + len(items) * (place < 0)


@reads("SequenceConstruct", "SequenceEmpty")
def _read_sequence(n: Node, *items: Tensor, dtype: int = 0) -> list[Value]:
    return [list(items)]


@reads("SequenceLength")
def _read_length(n: Node, items: list[Tensor]) -> Tensor:
    return full(len(items), (), INT64)


@reads("SequenceAt")
def _read_item(n: Node, items: list[Tensor], position: Tensor) -> Tensor:
    return items[_position(n, items, position)]


@reads("SequenceInsert")
def _read_insertion(
    n: Node, items: list[Tensor], x: Tensor, position: Tensor | None = None
) -> list[Value]:
    place = _position(n, items, position, 1)
    return [[*items[:place], x, *items[place:]]]


@reads("SequenceErase")
def _read_erasure(n: Node, items: list[Tensor], position: Tensor | None = None) -> list[Value]:
    place = _position(n, items, position)
    return [items[:place] + items[place + 1 :]]


@reads("SplitToSequence")
def _read_parts(
    n: Node, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if split is not None and split.ndim:
        sizes = n.numbers(split)
    else:
        each = 1 if split is None else max(n.number(split), 1)
        total = n.fixed_size(x.shape[axis])
        sizes = [min(each, total - start) for start in range(0, total, each)]
    parts = ops.split(x, axis=axis, sizes=sizes)
    return [
        [
            n.marked(y if keepdims or split is not None else ops.squeeze(y, axis), n.type_of(x))
            for y in parts
        ]
    ]


@reads("ConcatFromSequence")
def _read_joined(n: Node, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return n.marked((ops.stack if new_axis else ops.concat)(items, axis), n.type_of(items[0]))


@reads("Optional", "OptionalGetElement")
def _read_optional(n: Node, x: Value = None, *, type: Message | None = None) -> list[Value]:
    return [x]


@reads("OptionalHasElement")
def _read_presence(n: Node, x: Value = None) -> Tensor:
    return full(x is not None, (), BOOL)

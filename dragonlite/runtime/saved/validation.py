"""The checks on a node from a file that are the same for every operator.

What is particular to an operator is in its shape rule, `infer`, and in its `sanitize`.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

from dragonlite.core.sizes import Shape
from dragonlite.errors import FormatError
from dragonlite.graph.multiple import Bundle, Item
from dragonlite.graph.op import Composite, Op
from dragonlite.graph.requirements import collect_requirements, require_at_least, restate
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

# Below these, no kernel's index arithmetic can overflow.
_MOST_AXES = 32
_MOST_ELEMENTS = 2**48


def validated_node(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """The node of `op` on `inputs`. Its requirements are all that its kernels need."""
    _check_inputs(op, inputs)
    with collect_requirements() as requirements:
        node = Tensor.apply(op, *op.sanitize(*inputs))
        for spec in node.spec.items if isinstance(node.spec, Bundle) else [node]:
            check_shape(spec.shape)
        if isinstance(op, Composite):
            _check_expansion(op, node)
    node.requirements += tuple(requirements)
    return node


def check_shape(shape: Shape) -> None:
    fixed = math.prod(max(dim, 1) for dim in shape[:_MOST_AXES] if isinstance(dim, int))
    if len(shape) > _MOST_AXES or fixed > _MOST_ELEMENTS:
        raise FormatError("a shape is too large")
    for dim in shape:
        require_at_least(dim, 0, "shape {} has a negative size", shape)


def _check_inputs(op: Op, inputs: Sequence[Tensor]) -> None:
    kind: type = type(op)
    count = _input_count(kind)
    if not (inputs if count is None else len(inputs) == count):
        raise FormatError(f"it cannot take {len(inputs)} inputs")
    if any(isinstance(x.spec, Bundle) != isinstance(op, Item) for x in inputs):
        raise FormatError("it takes another kind of input")


@functools.cache
def _input_count(kind: Any) -> int | None:
    """How many inputs the operator's reference takes; None for any number."""
    _, *inputs = inspect.signature(kind.reference).parameters.values()
    return None if any(x.kind is x.VAR_POSITIONAL for x in inputs) else len(inputs)


def _check_expansion(op: Composite, node: Tensor) -> None:
    """State the requirements of the expansion now, since the compiler will not look at them."""
    expanded, given = op.expand(*node.inputs), set(node.inputs)
    op.require_exact_dtype(node.dtype, expanded)
    op.require_shape(node.shape, expanded.shape)
    for part in ancestors([expanded], given):
        if part not in given and part.op is not None:
            restate(validated_node(part.op, part.inputs).requirements)

"""Stores the activations between bfloat16 contractions, and their gradients, in 16 bits.

Only a node's dtype changes. Kernels widen what they load, so all arithmetic stays in float32.
A value is narrowed only if nothing but *plain* operators lie between it and the contractions on
both sides. So losses, statistics, coordinates, weights and their gradients never are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dragonlite.compiler.lowered import Anchor, Arrange, Fold, InMemory, Reused, WordOp
from dragonlite.core.dtypes import BOOL, FLOAT32, is_float
from dragonlite.core.narrow import BFLOAT16
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.activation import Activation
from dragonlite.graph.primitives.arithmetic import Maximum, Minimum
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import (
    Add,
    Cast,
    Compare,
    Divide,
    Multiply,
    Negate,
    Subtract,
    Where,
)
from dragonlite.graph.primitives.pooling import MaxPoolIndex, PoolPass
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Broadcast, Full, Pad, Reshape, Slice, Transpose
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

#: These may turn out to be their input's own memory, so they have its dtype.
_ALIASES = (Reshape, Transpose, Slice, Arrange, InMemory, Reused)
_ARITHMETIC = (Add, Subtract, Multiply, Divide, Negate, Maximum, Minimum, Where, Activation)
_PLAIN = (*_ALIASES, *_ARITHMETIC, PoolPass, Pad, Concat)


def _rounds(node: Tensor) -> bool:
    """Whether it rounds its input to bfloat16, as the factor of a contraction."""
    dtype = node.op.element if isinstance(node.op, WordOp) else node.dtype
    return bool(dtype == BFLOAT16)


def _needs_few_digits(user: Tensor) -> bool:
    """A sum averages the rounding away, and the others serve the gradients of ReLU and pooling."""
    if isinstance(user.op, Fold):
        return isinstance(user.op.reduce, Sum)
    if isinstance(user.op, Compare):
        return any(isinstance(x.op, Full) for x in user.inputs)
    return isinstance(user.op, MaxPoolIndex)


def _is_setting(x: Tensor) -> bool:
    """Whether the operand is a gain, a shift, a mask or an index, and so no data of its own."""
    is_mask = isinstance(x.op, Cast) and x.inputs[0].dtype == BOOL
    return is_mask or isinstance(x.op, Broadcast | Full) or not is_float(x.dtype)


def _activations(nodes: Sequence[Tensor]) -> set[Tensor]:
    """The results of contractions, and what plain operators make of those alone."""
    found: set[Tensor] = set()
    for node in nodes:
        if node.dtype != FLOAT32:
            continue
        plain = isinstance(node.op, _PLAIN) and all(
            x in found or _is_setting(x) for x in node.inputs
        )
        # A GPU's libraries give bfloat16, which is then widened.
        source = node.inputs[0] if isinstance(node.op, Cast) else node
        if plain or (
            isinstance(source.op, Anchor)
            and source.op.contracts
            and (source is node or source.dtype == BFLOAT16)
        ):
            found.add(node)
    return found


def _to_narrow(nodes: Sequence[Tensor], roots: Sequence[Tensor]) -> set[Tensor]:
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    activations = _activations(nodes).difference(roots)
    # The plain nodes whose own users lose nothing by rounding. The narrow ones lead to a factor.
    tolerant: set[Tensor] = set()
    narrow: set[Tensor] = set()
    for node in reversed(nodes):
        own = users[node]
        if node in activations and all(
            y in tolerant or _rounds(y) or _needs_few_digits(y) for y in own
        ):
            if any((y in tolerant and y in narrow) or _rounds(y) for y in own):
                narrow.add(node)
            if not isinstance(node.op, Anchor):
                tolerant.add(node)
    return narrow


def narrow_activations(roots: Sequence[Tensor]) -> list[Tensor]:
    """`roots`, which are lowered, rebuilt with bfloat16 as the dtype of each such node."""
    nodes = ancestors(roots)
    if not any(map(_rounds, nodes)):
        return list(roots)
    narrow, done = _to_narrow(nodes, roots), {x: x for x in nodes if x.op is None}
    for node in nodes:
        if node.op is None:
            continue
        inputs = [done[x] for x in node.inputs]
        dtype = BFLOAT16 if node in narrow else node.dtype
        with origin_scope(node.origin):
            if isinstance(node.op, _ALIASES):
                dtype = inputs[0].dtype
            elif isinstance(node.op, Concat):
                inputs = [x if x.dtype == dtype else Cast(dtype)(x) for x in inputs]
            if isinstance(node.op, Cast) and inputs[0].dtype == dtype:
                done[node] = inputs[0]
            else:
                done[node] = Tensor.node(node.op, tuple(inputs), Spec(node.shape, dtype))
    return [done[root] for root in roots]

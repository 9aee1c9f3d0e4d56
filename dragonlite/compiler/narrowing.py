"""Stores the activations between 16-bit contractions, and their gradients, in 16 bits.

Only a node's dtype changes. Kernels widen what they load, so all arithmetic stays in float32.
A value is narrowed only if nothing but *plain* operators lie between it and the contractions on
both sides. So losses, statistics, coordinates, weights and their gradients never are.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from dragonlite.compiler.lowered import Anchor, Arrange, Fold, InMemory, Reused, WordOp
from dragonlite.compiler.rewrite import rebuild
from dragonlite.core.dtypes import BOOL, FLOAT32, DType, is_float
from dragonlite.core.narrow import HALVES
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.activation import Activation
from dragonlite.graph.primitives.arithmetic import Maximum, Minimum
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import (
    Add,
    Cast,
    Compare,
    Divide,
    Elementwise,
    Multiply,
    Negate,
    Subtract,
    Where,
)
from dragonlite.graph.primitives.pooling import MaxPoolIndex, PoolPass
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Broadcast, Full, Pad, Reshape, Slice, Transpose
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, users_among

#: These may turn out to be their input's own memory, so they have its dtype.
_ALIASES = (Reshape, Transpose, Slice, Arrange, InMemory, Reused)
_VIEWS = (*_ALIASES, Broadcast)
_LOADERS = (Elementwise, Fold, Pad, PoolPass)
_ARITHMETIC = (Add, Subtract, Multiply, Divide, Negate, Maximum, Minimum, Where, Activation)
_PLAIN = (*_ALIASES, *_ARITHMETIC, PoolPass, Pad, Concat)


def _rounds(node: Tensor, half: DType) -> bool:
    """Whether the node rounds its input to `half`, as the factor of a contraction."""
    dtype = node.op.element if isinstance(node.op, WordOp) else node.dtype
    return bool(dtype == half)


def _widens(node: Tensor, half: DType) -> bool:
    """Whether the node is a result that a GPU's library has given in `half`, as float32."""
    return node.op == Cast(FLOAT32) and node.inputs[0].dtype == half


def _needs_few_digits(user: Tensor) -> bool:
    """Whether `user` is a sum, which averages rounding away, or only a gradient's mask."""
    if isinstance(user.op, Fold):
        return isinstance(user.op.reduce, Sum)
    if isinstance(user.op, Compare):
        return any(isinstance(x.op, Full) for x in user.inputs)
    return isinstance(user.op, MaxPoolIndex)


def _is_auxiliary(x: Tensor) -> bool:
    """Whether the operand is a gain, a shift, a mask or an index, and so no activation."""
    is_mask = isinstance(x.op, Cast) and x.inputs[0].dtype == BOOL
    return is_mask or isinstance(x.op, Broadcast | Full) or not is_float(x.dtype)


def _activations(nodes: Sequence[Tensor], half: DType) -> set[Tensor]:
    """The results of contractions, and what plain operators make of those alone."""
    found: set[Tensor] = set()
    for node in nodes:
        if node.dtype != FLOAT32:
            continue
        plain = isinstance(node.op, _PLAIN) and all(
            x in found or _is_auxiliary(x) for x in node.inputs
        )
        if plain or _widens(node, half) or (isinstance(node.op, Anchor) and node.op.narrows_result):
            found.add(node)
    return found


def _to_narrow(nodes: Sequence[Tensor], roots: Collection[Tensor], half: DType) -> set[Tensor]:
    """The nodes whose dtype becomes `half`."""
    users = users_among(nodes)
    activations = _activations(nodes, half).difference(roots)

    def is_only_loaded(node: Tensor) -> bool:
        """Whether all that read the node are kernels of ours, which take any float."""
        return node not in roots and all(
            is_only_loaded(y) if isinstance(y.op, _VIEWS) else isinstance(y.op, _LOADERS)
            for y in users[node]
        )

    # The plain nodes whose own users lose nothing by rounding. The narrow ones lead to a factor.
    tolerant: set[Tensor] = set()
    narrow: set[Tensor] = set()
    for node in reversed(nodes):
        own = users[node]
        if _widens(node, half) and is_only_loaded(node):  # it has been rounded already
            narrow.add(node)
        elif node in activations and all(
            y in tolerant or _rounds(y, half) or _needs_few_digits(y) for y in own
        ):
            if any((y in tolerant and y in narrow) or _rounds(y, half) for y in own):
                narrow.add(node)
            if not isinstance(node.op, Anchor):
                tolerant.add(node)
    return narrow


def _narrowed(roots: Sequence[Tensor], half: DType) -> Sequence[Tensor]:
    nodes = ancestors(roots)
    if not any(_rounds(node, half) for node in nodes):
        return roots
    narrow = _to_narrow(nodes, set(roots), half)

    def retyped(node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor:
        inputs = [new[x] for x in node.inputs]
        dtype = half if node in narrow else node.dtype
        if isinstance(node.op, _VIEWS):
            dtype = inputs[0].dtype
        elif isinstance(node.op, Concat):
            inputs = [x if x.dtype == dtype else Cast(dtype)(x) for x in inputs]
        if isinstance(node.op, Cast) and inputs[0].dtype == dtype:
            return inputs[0]
        return Tensor.node(node.op, tuple(inputs), Spec(node.shape, dtype))

    return rebuild(roots, retyped)


def narrow_activations(roots: Sequence[Tensor]) -> Sequence[Tensor]:
    """`roots`, which are lowered, rebuilt with the activations between contractions in 16 bits."""
    return functools.reduce(_narrowed, HALVES.values(), roots)

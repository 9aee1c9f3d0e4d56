"""Folds the constant gain after a convolution, as of a BatchNorm in TEST, into its filters.

The filters are then prepared once, and cuDNN adds the shift and applies the ReLU itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.compiler.channelwise import constant_operand
from dragonlite.compiler.constants import is_constant
from dragonlite.compiler.rewrite import rebuild
from dragonlite.graph.op import INTEGER_PRECISION
from dragonlite.graph.primitives.convolution import Conv
from dragonlite.graph.primitives.elementwise import Multiply
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, users_among


def _channel_gain(node: Tensor) -> Tensor | None:
    """The gain, if the node is a convolution by constant filters times a constant per channel."""
    if not (isinstance(node.op, Multiply) and isinstance((y := node.inputs[0]).op, Conv)):
        return None
    gain = constant_operand(node.inputs[1])
    if gain is None or gain.size != gain.shape[1] or not is_constant(y.inputs[1]):
        return None
    # Scaled filters could leave the range of float16, and int8 has scales of its own.
    return None if y.op.precision in ("float16", INTEGER_PRECISION) else gain


def fold_gains(roots: Sequence[Tensor]) -> Sequence[Tensor]:
    """`roots`, with every gain folded that is the only user of its convolution."""
    nodes = ancestors(roots)
    users, results = users_among(nodes), set(roots)
    gains = {
        node: gain
        for node in nodes
        if (gain := _channel_gain(node)) is not None
        and len(users[node.inputs[0]]) == 1
        and node.inputs[0] not in results
    }

    def folded(node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node not in gains:
            return None
        y = new[node.inputs[0]]
        assert y.op is not None
        return y.op(y.inputs[0], y.inputs[1] * new[gains[node]].swapaxes(0, 1))

    return rebuild(roots, folded) if gains else roots

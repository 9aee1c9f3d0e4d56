"""Recurrent cells, attention, and operators that run in Python."""

# ruff: noqa: E501

import numpy as np

from dragonlite import ops
from tests.ops.cases.case import H, Input, N, W, X, case, in_torch, real


def lstm_cell(sums, cell):
    i, f, o, g = np.split(sums, 4, 1)
    cell = cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    return np.stack([np.tanh(cell) / (1 + np.exp(-o)), cell])


def best_anchors(scores, offsets, im_info):
    """With one square anchor as large as a cell, and no offsets, a region starts at its cell."""
    cells = [np.unravel_index(plane.argmax(), plane.shape) for plane in scores[:, 0]]
    return np.array([[n, 16.0 * x, 16.0 * y] for n, (y, x) in enumerate(cells)])


def propose(*inputs):
    return ops.proposal(*inputs, ratios=[1], scales=[1], post_nms_top_n=1, min_size=1)[:, :3]


# fmt: off
CASES = {
    "attention": case(lambda *a: ops.attention(*a, causal=True), in_torch(lambda F, *a: F.scaled_dot_product_attention(*a, is_causal=True)), real(N, 2, H, 5), real(N, 2, W, 5), real(N, 2, W, 3)),
    "attention with a bias": case(lambda *a: ops.attention(*a, scale=0.3), in_torch(lambda F, *a: F.scaled_dot_product_attention(*a, scale=0.3)), real(N, 2, H, 5), real(N, 2, W, 5), real(N, 2, W, 3), real(2, 1, W)),
    "lstm_cell": case(lambda *a: ops.stack(ops.lstm_cell(*a)), lstm_cell, real(N, 76), X),
    "python_operator": case(lambda x: ops.python_operator(np.sinh, lambda dy, x: dy * np.cosh(x))(x), np.sinh, X, order=1),
    "proposal": case(
        propose, best_anchors,
        Input((N, 1, H, W), 0, 1), Input((N, 4, H, W), 0, 0), Input((N, 3), shaped=lambda draws, sizes: draws * 0 + [999, 999, 1]), order=0,
    ),
}
# fmt: on

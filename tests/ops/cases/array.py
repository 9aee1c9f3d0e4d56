"""Moving, indexing and making elements."""

# ruff: noqa: E501

from functools import partial

import numpy as np
from numpy import s_

from dragonlite import ops
from tests.ops.cases.case import BYTES, CUBE, IMAGES, INTS, H, N, W, X, case, real, whole


def assign(index, *inputs, **options):
    """`index` takes any inputs between the first and the last."""

    def formula(x, *rest):
        x = x.copy()
        x[index(*rest[:-1])] = rest[-1]
        return x

    return case(
        lambda x, *rest: ops.assign(x, index(*rest[:-1]), rest[-1]), formula, *inputs, **options
    )


def pad(x, pads, mode, **options):
    constant = {"constant_values": options["value"]} if options else {}
    order = 0 if x.dtype else 2
    return case(
        lambda a: ops.pad(a, pads, mode, **options),
        lambda a: np.pad(a, pads, mode, **constant),
        x,
        order=order,
    )


def added_at(x, indices, values):
    x = x.copy()
    np.add.at(x, s_[:, indices], values)
    return x


# fmt: off
CASES = {
    "reshape": case(lambda a: ops.reshape(a, (-1, 7, 5)), lambda a: a.reshape(-1, 7, 5), real(N, 5, 7)),
    "reshape transposed": case(lambda a: a.T.reshape((35, -1)), None, real(N, 5, 7)),
    "transpose": case(lambda a: ops.transpose(a, (2, 0, 1)), lambda a: a.transpose(2, 0, 1), CUBE),
    "dimshuffle": case(lambda a: a.dimshuffle(2, "x", 0), lambda a: a.T, real(N, 1, W)),
    "broadcast_to": case(lambda a: a.broadcast_to((3, 5, 7)), lambda a: np.tile(a, (3, 1, 7)), real(5, 1)),
    "flatten": case(lambda a: ops.flatten(a, 1, 2), lambda a: a.reshape(len(a), -1, a.shape[3]), IMAGES),
    "expand_dims": case(lambda a: ops.expand_dims(a, -2), lambda a: a[:, :, None], CUBE),
    "squeeze": case(lambda a: ops.squeeze(a, (1, -1)), lambda a: a[:, 0, :, 0], real(N, 1, W, 1)),
    "concat": case(lambda *a: ops.concat(a, 1), lambda *a: np.hstack(a), X, real(N, 1), real(N, 16)),
    "concat batches": case(lambda a, b: ops.concat([a, b, a]), lambda a, b: np.vstack([a, b, a]), X, real(2, 19)),
    "stack": case(lambda *a: ops.stack(a, -1), lambda *a: np.stack(a, -1), X, X),
    "split": case(lambda a: ops.split(a, 3, 1)[1], lambda a: a[:, 2:4], IMAGES),
    "split at places": case(lambda a: ops.split(a, [1, 3], 2)[2], lambda a: a[:, :, 3:], CUBE),
    "tile": case(lambda a: ops.tile(a, (2, 1, 3)), lambda a: np.tile(a, (2, 1, 3)), X),
    "repeat": case(lambda a: ops.repeat(a, 3, 1), lambda a: a.repeat(3, 1), CUBE),
    "repeat flat": case(lambda a: ops.repeat(a, 2), lambda a: a.repeat(2), X),
    "channel_shuffle": case(lambda a: ops.channel_shuffle(a, 2), lambda a: a[:, [0, 3, 1, 4, 2, 5]], IMAGES),
    "pad": pad(X, [(0, 0), (2, 3)], "constant"),
    "pad with a value": pad(CUBE, [(1, 0), (0, 0), (2, 1)], "constant", value=1.5),
    "pad bytes": pad(BYTES, [(0, 1), (17, 0)], "constant", value=255),
    "pad reflect": pad(CUBE, [(0, 0), (11, 1), (2, 3)], "reflect"),
    "pad edge": pad(CUBE, [(0, 0), (0, 2), (3, 1)], "edge"),
    "shape": case(ops.shape, lambda a: np.array(a.shape), IMAGES, order=0),
    "arange": case(lambda a: a + ops.arange(40, 2, -2), lambda a: a + np.arange(40, 2, -2), X),
    "arange of floats": case(lambda a: a * ops.arange(0.5, 5.1, 0.25, "float64"), lambda a: a * np.arange(0.5, 5.1, 0.25), X),
    "fill": case(lambda a: ops.fill(a, 7, "int32"), lambda a: np.full(a.shape, 7), CUBE, order=0),
    "one_hot": case(partial(ops.one_hot, depth=5, on_value=2, off_value=-1), lambda i: 3 * np.eye(5)[i] - 1, whole((N, W), 0, 5), order=0),

    "[] slice": case(lambda a: a[:, 2:13], None, X),
    "[] from the end": case(lambda a: a[:-1, ..., -3:, 1:-2], None, IMAGES),
    "[] integers": case(lambda a: a[:, -1, None, 2], None, IMAGES),
    "[] steps": case(lambda a: a[::2, ::-1, -2:0:-3, 1::2], None, IMAGES),
    "[] one row broadcasts": case(lambda a: a - a[..., :1] * a[..., -1:], None, CUBE),
    "[] arrays": case(lambda a: a[:, [0, -1, 0], :, np.array([[1], [-2]])], None, IMAGES),
    "[] tensors": case(lambda a, i, j: a[:, i, j], None, IMAGES, whole((N, 1), -6, 6), whole((2,), -3, 3, "int32")),
    "[] fixed mask": case(lambda a: a[:, np.arange(19) % 3 == 0], None, X),
    "[] mask": case(lambda a: a[a[:, :, 0] > 0, 1:], None, CUBE),
    "take": case(partial(ops.take, axis=1), partial(np.take, axis=1), CUBE, whole((H, 2), 0, 5)),
    "take_along_axis": case(ops.take_along_axis, lambda a, i: np.take_along_axis(a, i, -1), X, whole((N, W), 0, 19)),
    "index_add": case(partial(ops.index_add, axis=1), added_at, CUBE, whole((H,), 0, 5), real(N, H, W)),
    "assign": assign(lambda: s_[:, 1, None, 2:-1], IMAGES, real(W)),
    "assign with steps": assign(lambda: s_[::2, :, ::-3], CUBE, real(5, 1)),
    "assign at repeated indices": assign(lambda i: s_[:, i], X, whole((23,), -19, 19), real(N, 23)),
    "assign under a mask": assign(lambda a: a > 0, X, INTS, real()),
    "masked_assign": case(lambda a, b: ops.masked_assign(a, a > 0, b), lambda a, b: np.where(a > 0, b, a), X, real(19)),
    "masked_select": case(lambda a, b: ops.masked_select(a, b > 0), lambda a, b: a[:, b > 0].ravel(), X, whole((19,), -1, 3)),
    "nonzero": case(lambda a: ops.nonzero(a), np.argwhere, whole((N, 2, W), -1, 2), order=0),
}
# fmt: on

"""An operator that is misused says so as the graph is built."""

import numpy as np
import pytest

from dragonlite import ops
from dragonlite.errors import DTypeError, GraphError, ShapeError
from tests.support.graphs import leaf

X, IMAGES, FILTERS = leaf(2, 3), leaf(2, 4, 5, 5), leaf(6, 4, 3, 3)

MISTAKES = [
    (lambda: X + leaf(2, 4), ShapeError, r"\(2, 3\) and \(2, 4\)"),
    (lambda: X @ X, ShapeError, r"\(m, k\) and \(k, n\), got \(2, 3\) and \(2, 3\)"),
    (lambda: X.reshape((4, -1)), ShapeError, "cannot reshape"),
    (lambda: X.reshape((-1, -1)), ShapeError, "only one size may be -1"),
    (lambda: X.reshape((2.5, 2)), DTypeError, "whole numbers"),
    (lambda: X.transpose((0, 0)), ShapeError, "not an order"),
    (lambda: X.broadcast_to((3,)), ShapeError, "cannot broadcast"),
    (lambda: X.sum(2), ShapeError, "axis 2 is out of range"),
    (lambda: X.astype("complex64"), DTypeError, "unsupported dtype"),
    (lambda: X & X, DTypeError, "integers or booleans"),
    (lambda: (X > 0) - (X > 1), DTypeError, "booleans"),
    (lambda: -(X > 0), DTypeError, "booleans"),
    (lambda: X + "one", DTypeError, "array of numbers"),
    (lambda: bool(X > 0), DTypeError, "ops.where"),
    (lambda: ops.exp(2.0), DTypeError, "dragonlite.constant"),
    (lambda: ops.softmax(np.ones((2, 3))), DTypeError, "dragonlite.constant"),
    (lambda: ops.conv2d(IMAGES, np.ones((6, 4, 3, 3))), DTypeError, "dragonlite.constant"),
    (lambda: ops.concat([]), ShapeError, "at least one"),
    (lambda: ops.concat([X, leaf(2, 4)]), ShapeError, "only on axis 0"),
    (lambda: ops.flatten(IMAGES, 2, 1), ShapeError, "comes after"),
    (lambda: ops.conv2d(X, FILTERS), ShapeError, "4 axes"),
    (lambda: ops.conv2d(leaf(2, 5, 5, 4), FILTERS), ShapeError, "5 channels.*take 4"),
    (lambda: ops.conv2d(IMAGES, FILTERS, dilation=3), ShapeError, "does not fit"),
    (lambda: ops.conv2d(IMAGES, FILTERS, stride=0), ShapeError, "stride is 0"),
    (lambda: ops.conv2d(IMAGES, FILTERS, stride=1.5), DTypeError, "whole numbers"),
    (lambda: ops.conv2d(IMAGES, FILTERS, pad=(1, 1, 1)), ShapeError, "3 values"),
    (lambda: ops.conv2d(IMAGES, FILTERS, group=4), ShapeError, "4 groups"),
    (lambda: ops.max_pool(IMAGES, 7), ShapeError, "does not fit"),
    (lambda: ops.avg_pool(IMAGES, 2, pad=2), ShapeError, "not smaller than the kernel"),
    (lambda: ops.softmax_cross_entropy(X, X), ShapeError, "need 2 labels"),
    (lambda: ops.dropout(X, 1), GraphError, "ratio is 1"),
]


@pytest.mark.parametrize(("build", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(build, kind, message):
    with pytest.raises(kind, match=message):
        build()


def test_numpy_integers_and_arrays_serve_as_settings():
    two = np.int64(2)
    y = ops.conv2d(IMAGES, leaf(6, 2, 3, 3), stride=np.array([2, 1]), pad=two, group=two)
    assert y.shape == (2, 6, 4, 7)
    assert y.sum(np.array([0, 2])).reshape(np.int64(42)).shape == (42,)

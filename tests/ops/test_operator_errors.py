"""An operator that is misused says so as the graph is built."""

import inspect

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import ArgumentError, DTypeError, GraphError, ShapeError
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
    (lambda: ~X, DTypeError, "~ needs integers"),
    (lambda: X @ leaf(), ShapeError, "cannot take a scalar"),
    (lambda: IMAGES @ leaf(4), ShapeError, r"got \(2, 4, 5, 5\) and \(4,\)"),
    (lambda: X.dimshuffle(0), ShapeError, "cannot reshape"),
    (lambda: X.dimshuffle(0, "y"), DTypeError, "an axis must be"),
    (lambda: ops.softmax(X, None), DTypeError, "an axis must be"),
    (lambda: ops.conv2d([IMAGES, FILTERS], 6), DTypeError, "an argument of its own"),
    (lambda: ops.conv2d(IMAGES, FILTERS, leaf(4)), ShapeError, "needs 6 values"),
    (lambda: ops.sum(np.ones(2)), DTypeError, "dragonlite.constant"),
    (lambda: ops.concat(X), DTypeError, "a list of tensors"),
    (lambda: ops.stack([X, X.T]), ShapeError, "cannot be stacked"),
    (lambda: ops.squeeze(X, 0), ShapeError, "does not have size 1"),
    (lambda: ops.repeat(X, -1), ArgumentError, "repeats is -1"),
    (lambda: ops.channel_shuffle(IMAGES, 3), ShapeError, "into 3 groups"),
    (lambda: ops.pad(X, [(1, 1)]), ShapeError, "for each axis"),
    (lambda: ops.pad(X, [(0, 0), (-1, 0)]), ShapeError, "a pad is -1"),
    (lambda: ops.pad(X, [(0, 0)] * 2, "wrap"), ArgumentError, "unknown mode"),
    (lambda: ops.arange(0, 5, 0), ArgumentError, "step of a range is 0"),
    (lambda: ops.arange(0, np.inf), ArgumentError, "number is inf"),
    (lambda: ops.fill((2, -1)), ShapeError, "negative size"),
    (lambda: ops.fill(2, 0.5, "int32"), DTypeError, "int32 cannot"),
    (lambda: ops.random_uniform(2, 1, 0), ArgumentError, "high is 0"),
    (lambda: ops.random_normal(2, dtype="int32"), DTypeError, "cannot be int32"),
    (lambda: ops.assign(X, 0, leaf(2)), ShapeError, "cannot broadcast"),
    (lambda: ops.resize_nearest(IMAGES), ArgumentError, "a size or a scale"),
    (lambda: ops.resize_bilinear(IMAGES, scale=0.1), ShapeError, r"to \(0, 0\)"),
    (lambda: ops.roi_pool(IMAGES, leaf(3, 4), 2), ShapeError, r"not \(regions, 5\)"),
    (lambda: ops.roi_align(X, leaf(3, 5), 2), ShapeError, "the images must be"),
    (lambda: ops.drop_block(IMAGES, 0.1, 6), ShapeError, "side 6 does not fit"),
    (lambda: ops.fully_connected(X, leaf(3, 2)), ShapeError, r"\(outputs, inputs\)"),
    (lambda: ops.affine(IMAGES, leaf(5)), ShapeError, "does not fit shape"),
    (lambda: ops.batch_norm(X, leaf(2), leaf(3)), ShapeError, "mean has shape"),
    (lambda: ops.batch_norm(X, leaf(3), leaf(3) + 1), GraphError, "variance is computed"),
    (lambda: ops.group_norm(IMAGES, 3), ShapeError, "4 channels cannot"),
    (lambda: ops.layer_norm(X, leaf(2)), ShapeError, "normalised axes"),
    (lambda: ops.l1_loss(X, leaf(3)), ShapeError, "targets have shape"),
    (lambda: ops.l2_loss(X, X, "avg"), ArgumentError, "unknown reduction"),
    (lambda: ops.ctc_loss(X, X), ShapeError, "time, batch, classes"),
    (lambda: ops.accuracy(X, leaf(2), top_k=4), ShapeError, "only 3 classes"),
]


@pytest.mark.parametrize(("build", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(build, kind, message):
    with pytest.raises(kind, match=message) as raised:
        build()
    assert raised.value.origin.file == __file__


def test_a_mistake_in_sizes_that_vary_is_found_at_the_call(reference):
    x = dg.Tensor("x")
    y = ops.channel_shuffle(x, 2, axis=2)
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(ShapeError, match=f":{line}: 5 channels cannot be split"):
        dg.function([x], y)(np.ones((1, 4, 5)))


def test_numpy_integers_and_arrays_serve_as_settings():
    two = np.int64(2)
    y = ops.conv2d(IMAGES, leaf(6, 2, 3, 3), stride=np.array([2, 1]), pad=two, group=two)
    assert y.shape == (2, 6, 4, 7)
    assert y.sum(np.array([0, 2])).reshape(np.int64(42)).shape == (42,)


def test_a_blank_beyond_the_classes_and_fractional_parts_are_refused():
    x = dg.Tensor(shape=(4, 2, 3))
    with pytest.raises(dg.Error, match="the blank is class 3, but there are 3"):
        dg.ops.ctc_decode(x, blank=3)
    with pytest.raises(dg.Error, match="sizes"):
        dg.ops.split(x, sizes=[1.5, 2.5])

"""What `grad` and `constant` promise beyond their values. Dragon 0.3 broke each."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import ShapeError

pytestmark = pytest.mark.usefixtures("reference")


def test_a_gradient_leaves_the_users_tensor_of_its_name_alone():
    w, mine = dg.Tensor("w", (1,)).Constant(3), dg.Tensor("w_grad", (1,)).Constant(7)
    slopes = dg.grad(w * w, [w])
    assert (type(slopes), dg.function([], slopes[0])(), mine.get_value()) == (list, 6, 7)
    with pytest.raises(TypeError, match="known_grads"):
        dg.grad(w * w, w, known_grads=None)


def test_a_gradient_does_not_change_the_phase():
    x = dg.Tensor("x", (50,)).Constant(1)
    with dg.phase_scope("TEST"):
        dg.grad(x * x, x)
        assert (dg.function([], ops.dropout(x))() == 1).all()


def test_a_constants_dtype_and_verified_shape():
    assert [dg.constant(1, dtype).dtype for dtype in ("int32", np.float64)] == ["int32", "float64"]
    assert dg.constant([[1, 2]], shape=(None, 2), verify_shape=True).shape == (1, 2)
    with pytest.raises(ShapeError, match="does not fit"):
        dg.constant([1], shape=(3,), verify_shape=True)


def test_a_constant_that_is_overwritten_was_not_folded(compiled):
    c = dg.constant([2.0])
    run = dg.function([], c * 3 + 1)
    assert run() == 7
    c.set_value([5])
    assert run() == 16

"""Which of a bfloat16 graph's temporaries have 16 bits."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.narrow import BFLOAT16
from dragonlite.core.sizes import Sizes
from tests.support.graphs import REFERENCE, Graph, cpu_backend, leaf, normal, plan_of
from tests.support.narrow import BFLOAT16_MACHINES, relative_error

BACKEND = cpu_backend(BFLOAT16_MACHINES["avx512bf16"])


def training_step(precision, batch):
    """The inputs, and the loss and gradients, of a net with the usual kinds of layer."""
    x, labels = leaf(batch, 3, 32, 32), leaf(batch, 5)
    weights = [
        leaf(16, 3, 3, 3),
        leaf(16, 1, 3, 3),
        leaf(16, 16, 1, 1),
        leaf(8, 32, 3, 3),
        leaf(8, 5),
    ]

    def normalized(x):
        centred = x - x.mean((0, 2, 3), keepdims=True)
        return centred / ops.sqrt((centred * centred).mean((0, 2, 3), keepdims=True) + 1e-5)

    with dg.precision_scope(precision):
        y = ops.max_pool(ops.relu(normalized(ops.conv2d(x, weights[0], pad=1))), 2, stride=2)
        z = ops.relu(normalized(ops.conv2d(y, weights[1], pad=1, group=16)))
        z = ops.relu(y + normalized(ops.conv2d(z, weights[2])))
        z = ops.relu(normalized(ops.conv2d(ops.concat([y, z], 1), weights[3], stride=2)))
        loss = ((z.mean((2, 3)) @ weights[4] - labels) ** 2).sum()
    return [x, labels, *weights], [loss, *dg.grad(loss, weights)]


def test_training_takes_far_less_memory():
    wide, narrow = (
        plan_of(*training_step(precision, 64), BACKEND).arena.offsets(Sizes({}))[-1]
        for precision in ("float32", "bfloat16")
    )
    assert narrow < 0.65 * wide


@pytest.mark.parametrize("machine", BFLOAT16_MACHINES.values(), ids=BFLOAT16_MACHINES)
def test_the_gradients_stay_near_those_of_float32(machine, rng):
    graphs = [Graph(*training_step(precision, 4)) for precision in ("bfloat16", "float32")]
    arrays = [normal(rng, *x.shape) for x in training_step("float32", 4)[0]]
    found, expected = graphs[0](cpu_backend(machine), *arrays), graphs[1](REFERENCE, *arrays)
    errors = list(map(relative_error, found, expected))
    assert 0 < errors[0] < 2e-3
    assert max(errors) < 0.15  # ReLU and pooling choose otherwise here and there


def narrow_shapes(build):
    x, w, other = leaf(300, 40), leaf(40, 50), leaf(300, 50)
    with dg.precision_scope("bfloat16"):
        plan = plan_of([x, w, other], [build(x @ w, other) @ w.T], BACKEND)
    narrow = [t for t in plan.arena.tensors if t.dtype == BFLOAT16]
    return sorted(type(t.op).__name__ for t in narrow if t.shape == other.shape)


def test_a_result_that_only_leads_to_the_next_product_is_narrow():
    assert narrow_shapes(lambda y, _: ops.relu(y - y.mean(0))) == ["Relu", "TiledMatMul"]


@pytest.mark.parametrize(
    "build",
    [
        lambda y, _: ops.softmax(y, 0),
        lambda y, labels: y - labels - y.mean(0),
        lambda y, _: (y + 300) - ops.floor(y + 300).mean(0),
    ],
    ids=["scores", "a difference from data", "coordinates"],
)
def test_what_needs_its_digits_is_rounded_only_as_a_factor(build):
    assert narrow_shapes(build) in (["Cast"], ["Subtract"])


def test_users_cannot_have_the_dtypes_of_the_compiler():
    for dtype in (BFLOAT16, np.int8):
        with pytest.raises(dg.Error, match="unsupported dtype"):
            dg.Tensor("x", (2,), dtype)

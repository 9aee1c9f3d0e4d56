"""The shape of the GPU's work: its launches, its blocks, and how wide its accesses are."""

import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cuda import settings
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.kernels import trace_kernels
from dragonlite.backends.cuda.lowering import GpuTarget
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.ops.norm import standardize
from tests.support.graphs import leaf, plan_of

MULTIPROCESSORS = 132


def kernels(inputs, outputs, overwrites=None):
    task = Task(inputs, outputs, overwrites or {})
    plan = make_plans(task, GpuTarget(MULTIPROCESSORS))[0]
    return [kernel for wave in plan.groups for kernel in trace_kernels(plan, wave)]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2**24,), 0),
        ((2, 2**23), 1),
        ((2**23, 2), 1),
        ((2**23, 2), 0),
        ((2, 2**23), 0),
        ((4096, 4096), 0),
        ((4096, 4096), 1),
        ((128, 64, 56, 56), (0, 2, 3)),
        ((128 * 7 * 7, 2048), 0),
    ],
)
def test_a_large_sum_fills_the_gpu_whichever_axis_is_long(shape, axes):
    x = leaf(*shape)
    (first,) = kernels([x], [x.sum(axes)])
    assert first.tasks // BLOCK_THREADS >= 2 * MULTIPROCESSORS


def layer_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / ops.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("function", [ops.softmax, ops.log_softmax, layer_norm])
@pytest.mark.parametrize("shape", [(None, 10), (128, 1000), (700, 10_000), (None, 21, 64, 64)])
def test_a_normalisation_is_one_launch(function, shape):
    x = leaf(*shape)
    (kernel,) = kernels([x], [function(x)])
    assert "__shfl_xor_sync" in print_kernel(kernel) or len(shape) == 4


def test_batch_norm_and_relu_are_two_launches_each_way():
    x, dy, gamma = leaf(128, 64, 56, 56), leaf(128, 64, 56, 56), leaf(64)
    y = ops.relu(standardize(x, (0, 2, 3), 1e-5).y * gamma.reshape((1, 64, 1, 1)))
    assert len(kernels([x, gamma], [y])) == 2
    assert len(kernels([x, dy, gamma], [y, *dg.grad(y * dy, [x, gamma])])) <= 4


@pytest.mark.parametrize(
    ("precision", "last"), [("float32", False), ("tf32", True), ("float16", True)]
)
def test_only_tensor_cores_get_their_channels_last(precision, last, monkeypatch):
    monkeypatch.setattr(settings, "_chosen", settings.Settings())
    x, w = leaf(2, 8, 9, 9), leaf(8, 8, 3, 3)
    with dg.precision_scope(precision):
        plan = plan_of([x, w], [ops.max_pool(ops.conv(x, w), 2)], GpuTarget(MULTIPROCESSORS))
    (anchor,) = [group.anchor for group in plan.groups if group.anchor is not None]
    assert anchor.op.channels_last == last
    assert last or len(plan.groups) == 2  # nothing is transposed


def test_a_loss_and_its_gradient_are_few_launches():
    x, labels = leaf(None, 1000), leaf(None, dtype="int64")
    loss = ops.softmax_cross_entropy(x, labels)
    assert len(kernels([x, labels], [loss, dg.grad(loss, x)])) <= 4


@pytest.mark.parametrize(("count", "launches"), [(60, 1), (200, 2)])
def test_updates_share_launches_as_far_as_4_kb_of_arguments_go(count, launches):
    weights = [leaf(None) for _ in range(count)]
    slopes = [leaf(*w.shape) for w in weights]
    updated = [w - 0.1 * slope for w, slope in zip(weights, slopes, strict=True)]
    found = kernels(weights + slopes, updated, {i: i for i in range(count)})
    assert len(found) == launches
    for kernel in found:
        assert 8 * (1 + len(kernel.arguments)) <= 4096
        assert len(kernel.kinds) == 1


@pytest.mark.parametrize(
    ("view", "wide"),
    [
        (lambda x: x, True),
        (lambda x: x[:, 4:], True),
        (lambda x: x[:, 1:-3], False),
        (lambda x: x[:, :-1], False),
    ],
)
def test_loads_are_wide_where_they_are_certain_to_be_aligned(view, wide):
    x = leaf(1024, 1024)
    (kernel,) = kernels([x], [view(x) * 2])
    assert ("= *(float4*)" in print_kernel(kernel)) == wide

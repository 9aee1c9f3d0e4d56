"""Groups that run band by band in one kernel give what they give apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cpu.tuned import chains
from dragonlite.backends.cpu.tuned.row_chains import RowChain
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.core.sizes import symbol
from dragonlite.graph.walk import leaves
from tests.support.graphs import MACHINES, Graph, cpu_backend, leaf, normal, plan_of
from tests.support.narrow import BFLOAT16_MACHINES
from tests.support.products import check_all_passes, images


def convolved(x, outputs, kernel, **options):
    shape = outputs, x.shape[1] // options.get("group", 1), kernel, kernel
    w = normal(np.random.default_rng(outputs), *shape) / np.sqrt(np.prod(shape[1:]), dtype="f4")
    return ops.relu(ops.conv2d(x, dg.constant(w), **options) + 0.1)


def inverted(x, kernel, **options):
    wide = convolved(convolved(x, 24, 1), 40, 1)
    narrow = convolved(convolved(wide, 40, kernel, group=40, **options), 17, 1)
    return convolved(narrow, 16, 1)


def pooled(x, kernel, stride, pad, dilation):
    y = convolved(convolved(x, 20, 1), 35, 1)
    return convolved(ops.max_pool(y, kernel, stride, min(pad, kernel - 1)), 18, 1)


def links_in(x, y, backend):
    plans = make_plans(Task([x], [y], constants=leaves([y], {x})), backend)
    return [len(g.links) for plan in plans for g in plan.groups if isinstance(g, chains.Chain)]


@settings(max_examples=6)
@given(
    st.sampled_from([*MACHINES, BFLOAT16_MACHINES["avx512bf16"]]),
    st.sampled_from([inverted, pooled]),
    st.sampled_from([2, 3, 5]),
    st.fixed_dictionaries(
        {"stride": st.integers(1, 3), "pad": st.integers(0, 2), "dilation": st.integers(1, 2)}
    ),
)
def test_any_chain(machine, block, kernel, options):
    narrow, rng = "bfloat16" in machine.dots, np.random.default_rng(0)
    x, backend = images(19, (4, 128, 128)), cpu_backend(machine)
    with dg.precision_scope("bfloat16" if narrow else "float32"):
        y = block(x, kernel, **options)
    assert links_in(x, y, backend)
    graph = Graph([x], [y])
    for batch, *size in [(3, 128, 128), (1, 9, 9), (2, 37, 10), (0, 9, 9)]:
        graph.check(backend, normal(rng, batch, 19, *size), tolerance=2e-2 if narrow else 1e-5)


@pytest.mark.parametrize(("size", "expected"), [(128, [3]), (14, [])])
def test_only_images_that_would_leave_the_cache_are_chained(size, expected):
    x = leaf(2, 19, size, size)
    assert links_in(x, inverted(x, 3, pad=1), cpu_backend(MACHINES[3])) == expected


WITHIN_ROWS = [
    lambda x: ops.softmax(x, -1),
    lambda x: ops.log_softmax(x.transpose((1, 0, 2)), -1).sum(-1),
    lambda x: ops.layer_norm(x, axis=1) * x.max(2, keepdims=True),
    lambda x: ops.softmax(ops.l2_norm(x, 2), 2)[::-1, :, 1:],
    lambda x: (y := x - x.mean(2, keepdims=True)) * y[:1] + y.sum(1, keepdims=True),
]


@settings(max_examples=12)
@given(
    st.sampled_from(MACHINES),
    st.sampled_from(WITHIN_ROWS),
    st.sampled_from([17, 300, 9001]),
    st.booleans(),
)
def test_any_chain_of_rows(machine, build, width, symbolic):
    sizes = [(11, 5, width), (1, 1, 2), (3, 0, 9), (2, 2, 20_000)][: None if symbolic else 1]
    x = leaf(*(symbol("size", n) if symbolic else n for n in sizes[0]))
    check_all_passes(cpu_backend(machine), build, [x], [[size] for size in sizes])


def test_a_softmax_is_one_kernel_with_no_temporary():
    x = leaf(None, 1000)
    plan = plan_of([x], [ops.softmax(x)])
    assert ([type(group) for group in plan.groups], plan.arena.tensors) == ([RowChain], [])


def test_a_result_that_is_read_across_its_rows_ends_the_chain():
    def build(x):
        y = x - x.max(1, keepdims=True)
        return y * y.T + y.sum(1)

    check_all_passes(cpu_backend(MACHINES[3]), build, [leaf(200, 200)], [[(200, 200)]])

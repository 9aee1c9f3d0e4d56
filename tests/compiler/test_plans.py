"""Simplification, fusion, memory sharing and updates in place."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.codegen.compiling import programs_of
from dragonlite.compiler import simplify
from dragonlite.compiler.constants import constant_leaf
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Sizes
from dragonlite.graph.primitives.views import Pad, narrow
from dragonlite.graph.walk import ancestors
from dragonlite.ops.array import full
from tests.support.graphs import Graph, leaf, normal, plan_of

A, B = (dg.constant(np.linspace(low, 2, 6, dtype=np.float32)) for low in (-1, 0.5))

#: For each rule, a function of a (batch, 6) matrix that it shortens.
SHORTENED = {
    "join_padded_parts": lambda x: dg.grad(narrow(x, 1, 1, 2).sum() + narrow(x, 1, 3, 2).max(), x),
    "drop_empty_pad": lambda x: Pad((0, 0), x.shape)(x),
    "fold_view_of_full": lambda x: x + full(2, (6,), FLOAT32),
    "fold_cast_of_count": lambda x: x * full(x.shape[0], x.shape, INT64),
    "fold_sum_of_ones": lambda x: x / full(1, x.shape, FLOAT32).sum(0),
    "drop_factor_of_one": lambda x: 1 * ops.tanh(x),
    "merge_reshapes": lambda x: x.T.reshape((-1,)).reshape((2, -1)),
    "merge_transposes": lambda x: x.reshape((-1, 2, 3)).transpose((1, 0, 2)).transpose((0, 2, 1)),
    "transpose_factors": lambda x: (x.T @ ops.tanh(x)).T,
    "mask_before_unpooling": lambda x: dg.grad(
        ops.exp(ops.max_pool(ops.relu(x.reshape((1, 1, -1, 6)) - 1), 3, stride=2)), x
    ),
    "subtract_by_adding": lambda x: x - A,
    "merge_shifts": lambda x: x + A + B,
    "scale_before_shifting": lambda x: (x + A) * B + x * A * B,
    "factor_out_of_sum": lambda x: (x * A * ops.tanh(x) * B).sum(0),
}


class WithRules(CpuBackend):
    def __init__(self, rules):
        super().__init__()
        self.rules, self.identity = rules, None

    def compile(self, task):
        return programs_of(make_plans(task, self, self.rules), self.machine)


def test_every_simplification_has_a_case():
    others = set(simplify.INTEGER_RULES)  # test_int8.py has those
    assert {getattr(simplify, name) for name in SHORTENED} == set(simplify.SIMPLIFICATIONS) - others


@pytest.mark.parametrize("name", SHORTENED)
def test_a_simplification_applies_and_keeps_the_value(name, rng):
    x, rule = leaf(None, 6), getattr(simplify, name)
    y = SHORTENED[name](x)
    given = {c: constant_leaf(c) for c in (A, B)}
    without, applied = ([n.op for n in ancestors(rewrite([y], on, given))] for on in ([], [rule]))
    assert applied != without
    for rules in ([], [rule], simplify.SIMPLIFICATIONS):
        Graph([x], [y]).check(WithRules(rules), normal(rng, 5, 6))


def test_a_sum_of_no_terms_is_zero_whatever_its_factor(compiled):
    x = leaf(None, 2)
    graph = Graph([x], [(x * x.mean(0)).sum(0)])
    assert graph(compiled, np.ones((0, 2), np.float32))[0].tolist() == [0, 0]


def test_zeros_of_opposite_sign_are_not_merged(compiled):
    x = leaf(1)
    results = Graph([x], [1 / (x * 0.0), 1 / (x * -0.0)])(compiled, np.ones(1, np.float32))
    assert np.concatenate(results).tolist() == [np.inf, -np.inf]


def kernels(build, *inputs):
    return len(plan_of(inputs, [build(*inputs)]).groups)


def test_an_elementwise_chain_is_one_kernel():
    x, b = leaf(None, 8), leaf(8)
    assert kernels(lambda x, b: ops.tanh(ops.relu(x * 2 + b) - ops.exp(x)), x, b) == 1


def test_views_take_no_kernel():
    assert kernels(lambda x: narrow(x.reshape((-1, 2, 4)).T, 0, 1, 2) + 1, leaf(None, 8)) == 1


def test_a_reduction_takes_in_what_it_sums():
    assert kernels(lambda x: ops.exp(x * x).sum(1), leaf(None, 8)) == 1


def test_a_product_takes_in_its_epilogue():
    assert kernels(lambda x, w, b: ops.relu(x @ w + b), leaf(None, 8), leaf(8, 5), leaf(5)) == 1


@pytest.mark.parametrize("channels", [2, 64])
def test_a_convolution_takes_in_its_epilogue(channels):
    x, w, b = leaf(None, channels, 16, 16), leaf(channels, channels, 3, 3), leaf(channels)
    bare = kernels(lambda x, w: ops.conv2d(x, w), x, w)
    assert kernels(lambda x, w, b: ops.relu(ops.conv2d(x, w, b)) * 2, x, w, b) == bare


def test_equal_nodes_are_computed_once():
    x, w = leaf(None, 8), leaf(8, 8)
    assert kernels(lambda x, w: x @ w + x @ w, x, w) == 1


def test_a_chain_of_products_takes_turns_in_two_slots():
    y = x = leaf(4, 8)
    w = leaf(8, 8)
    for _ in range(9):
        y = y @ w
    assert plan_of([x, w], [y]).arena.offsets(Sizes({}))[-1] == 2 * 4 * 8 * 4


def test_a_graph_deeper_than_the_recursion_limit(compiled):
    y = x = leaf(3)
    for _ in range(1500):
        y = y + 1
    assert Graph([x], [y])(compiled, np.zeros(3, np.float32))[0].tolist() == [1500] * 3


UPDATES = {
    "swap": lambda a, b: {a: b, b: a},
    "unchanged": lambda a, b: {a: a, b: a},
    "transpose": lambda a, b: {a: a.T + 1},
    "crossed": lambda a, b: {a: a + b, b: a - b},
    "product": lambda a, b: {a: a @ a, b: ops.relu(a @ a + b)},
    "reduction": lambda a, b: {a: a - a.mean(0), b: b.sum(1).broadcast_to(b.shape)},
    "first row": lambda a, b: {a: a + narrow(a, 0, 0, 1)},
    "rotate": lambda a, b: {a: ops.concat([narrow(a, 0, 1, 18), narrow(a, 0, 0, 1)])},
}


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("name", UPDATES)
def test_updates_read_the_old_values(name, in_place, compiled, rng):
    a, b = leaf(19, 19), leaf(19, 19)
    graph = Graph([a, b], [a * b], UPDATES[name](a, b), in_place)
    graph.check(compiled, normal(rng, 19, 19), normal(rng, 19, 19))


def test_a_back_end_may_claim_a_composite_before_it_is_expanded(rng):
    x, claiming = leaf(None, 6), CpuBackend()
    y = ops.softmax(x)
    claiming.lowerings.append(Rule(type(y.op), lambda op, x: -x))
    values = normal(rng, 3, 6)
    np.testing.assert_array_equal(Graph([x], [y])(claiming, values)[0], -values)

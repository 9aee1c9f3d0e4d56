"""Attention: the reference against PyTorch, the kernels against that, and finding it in a graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import Sizes, symbol
from tests.support.graphs import (
    MACHINES,
    REFERENCE,
    Graph,
    assert_close,
    cpu_backend,
    leaf,
    normal,
    plan_of,
)

MASKS = {
    "none": None,
    "padding": ("bool", lambda queries, keys: (2, 1, 1, keys)),
    "pairs": ("bool", lambda queries, keys: (queries, keys)),
    "bias": ("float32", lambda queries, keys: (3, queries, keys)),
}


def shapes(queries, keys, width, values):
    return [(2, 3, queries, width), (2, 3, keys, width), (2, 3, keys, values)]


def passes(build, dims, mask, sizes):
    """A graph of the result and its three gradients, and arrays for it."""
    rng, inputs = np.random.default_rng(0), [leaf(*shape) for shape in shapes(*dims)]
    arrays = [normal(rng, *shape) for shape in shapes(*sizes)]
    if mask:
        dtype, shape = mask
        draws = normal(rng, *shape(*sizes[:2]))
        inputs.append(leaf(*shape(*dims[:2]), dtype=dtype))
        arrays.append(draws > -0.5 if dtype == "bool" else np.where(draws > -1, draws, -np.inf))
    y = build(*inputs)
    return inputs, [y, *dg.grad(y * y, inputs[:3])], arrays


def kinds(inputs, outputs):
    groups = plan_of(inputs, outputs).groups
    return {type(node.op).__name__ for group in groups for node in group.nodes}


@pytest.mark.parametrize(("mask", "causal"), [("none", True), *((name, False) for name in MASKS)])
def test_the_reference_agrees_with_pytorch(mask, causal):
    torch, sizes = pytest.importorskip("torch"), (5, 7, 4, 3)
    inputs, outputs, arrays = passes(
        lambda *x: ops.attention(*x, causal=causal), sizes, MASKS[mask], sizes
    )
    given = [torch.tensor(a, requires_grad=n < 3) for n, a in enumerate(arrays)]
    y = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=causal)
    expected = [y.detach(), *torch.autograd.grad((y * y).sum(), given[:3])]
    for found, wanted in zip(Graph(inputs, outputs)(REFERENCE, *arrays), expected, strict=True):
        assert_close(found, wanted.numpy())


@settings(max_examples=12)
@given(
    st.sampled_from(MACHINES),
    st.tuples(*[st.sampled_from([1, 9, 70, 300])] * 2, *[st.sampled_from([1, 8, 21])] * 2),
    st.sampled_from(list(MASKS.values())),
    st.fixed_dictionaries({"causal": st.booleans(), "dropout": st.sampled_from([0, 0, 0.3])}),
    st.booleans(),
)
def test_any_attention(machine, sizes, mask, options, symbolic):
    dims = [symbol("length", 100) if symbolic and n < 2 else x for n, x in enumerate(sizes)]
    inputs, outputs, arrays = passes(lambda *x: ops.attention(*x, **options), dims, mask, sizes)
    Graph(inputs, outputs).check(cpu_backend(machine), *arrays, tolerance=3e-5)


def test_a_tile_that_is_taller_than_two_vectors():
    inputs, outputs, arrays = passes(ops.attention, (9, 2, 2, 1), None, (9, 2, 2, 1))
    Graph(inputs, outputs).check(cpu_backend(MACHINES[1]), *arrays)


def test_a_query_that_sees_no_key_gives_zeros(backend, rng):
    x, mask = leaf(1, 1, 20, 4), dg.constant(np.arange(20)[:, None] != 3)
    y = ops.attention(x, x, x, mask)
    found, gradient = Graph([x], [y, dg.grad(y, x)])(backend, normal(rng, *x.shape))
    assert found[0, 0].any(1).tolist() == [n != 3 for n in range(20)]
    assert np.isfinite(gradient).all()


def test_dropout_keeps_the_mean_and_stops_in_test(rng):
    x, ones = normal(rng, 1, 1, 400, 4) / 9, np.ones((1, 1, 400, 1), np.float32)
    q, v = leaf(*x.shape), leaf(*ones.shape)
    y = ops.attention(q, q, v, dropout=0.5)
    dropped = dg.function([q, v], y)(x, ones)
    assert (dropped.mean(), dropped.std()) == pytest.approx((1, 0.05), abs=0.01)
    with dg.phase_scope("TEST"):
        assert_close(dg.function([q, v], ops.attention(q, q, v, dropout=0.5))(x, ones), ones)


def scores_of(q, k):
    return q @ k.transpose((0, 1, 3, 2))


def weighted(scores, v):
    return ops.softmax(scores, -1) @ v


BY_HAND = {
    "plain": ("none", lambda q, k, v: weighted(scores_of(q, k) / 3, v)),
    "scaled first": ("none", lambda q, k, v: weighted(scores_of(q * 0.3, k), v)),
    "added": ("pairs", lambda q, k, v, m: weighted(0.3 * scores_of(q, k) - 1e4 * ~m, v)),
    "filled": ("padding", lambda q, k, v, m: weighted(ops.where(m, scores_of(q, k), -1e9), v)),
    "flipped": ("pairs", lambda q, k, v, m: weighted(ops.where(~m, -9, scores_of(q, k) / 2), v)),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_attention_by_hand_is_fused(name):
    mask, build = BY_HAND[name]
    dims = symbol("queries", 40), symbol("keys", 40), 8, 5
    inputs, outputs, arrays = passes(build, dims, MASKS[mask], (33, 50, 8, 5))
    found = kinds(inputs, outputs)
    assert found >= {"TiledAttention", "TiledAttentionGrad"}
    assert "TiledMatMul" not in found
    Graph(inputs, outputs).check(cpu_backend(MACHINES[3]), *arrays, tolerance=3e-5)


def test_weights_that_are_also_read_keep_their_gradient(rng):
    q, k, v = (leaf(*shape) for shape in shapes(20, 30, 8, 5))
    weights = ops.softmax(scores_of(q, k), -1)
    cost = ((weights @ v) ** 2).sum() + (weights**2).sum()
    graph = Graph([q, k, v], [weights, *dg.grad(cost, [q, k, v])])
    graph.check(cpu_backend(MACHINES[3]), *(normal(rng, *x.shape) for x in (q, k, v)))


@pytest.mark.parametrize("build", [ops.attention, BY_HAND["plain"][1]], ids=["operator", "by hand"])
def test_memory_is_linear_in_the_length(build):
    def arena(length):
        inputs = [leaf(*shape) for shape in shapes(length, length, 16, 16)]
        gradients = dg.grad(build(*inputs) ** 2, inputs)
        return plan_of(inputs, gradients).arena.offsets(Sizes({}))[-1]

    assert arena(4096) <= 4.1 * arena(1024)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.attention(x[0], x[0], x[0]), "needs four axes"),
        (lambda x: ops.attention(x, x, x[:, :, 1:]), "a value for each key"),
        (lambda x: ops.attention(x, x, x, x[0, 0] > 0), r"a mask of shape \(1, 1, 5, 4\)"),
        (lambda x: ops.attention(x, x, x, leaf(5, 5, dtype="int64")), "give mask > 0"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(dg.Error, match=message):
        build(leaf(2, 3, 5, 4))

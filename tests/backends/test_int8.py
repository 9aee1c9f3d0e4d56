"""Quantised graphs: the reference against whole numbers, and every kind of dot against that."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dragonlite as dg
from dragonlite import ops
from dragonlite.compiler import integers
from dragonlite.compiler.constants import constant_leaf
from dragonlite.compiler.rewrite import rewrite
from dragonlite.compiler.simplify import EXPANSIONS, SIMPLIFICATIONS
from dragonlite.core.dtypes import UINT8
from dragonlite.graph.primitives.quantization import FakeQuantize, FakeQuantizeWeights, Quantize
from dragonlite.graph.walk import ancestors, leaves
from tests.support import formulas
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
from tests.support.narrow import INT8_MACHINES
from tests.support.products import convolutions, images

machines = st.sampled_from(list(INT8_MACHINES.values()))
every_machine = pytest.mark.parametrize("machine", INT8_MACHINES.values(), ids=INT8_MACHINES)
zeros = st.sampled_from([0, 0, 3, 128, 255])


def whole_weights(rng, shape, axis=0):
    """Levels for which the scale is 1."""
    weights = rng.integers(-127, 128, shape).astype(np.float32)
    np.moveaxis(weights, axis, 0)[(slice(None), *[0] * (len(shape) - 1))] = -127
    return weights


def convolved(x, weights, zero, scale=1, **options):
    w = FakeQuantizeWeights(0)(dg.constant(weights))
    return ops.conv2d(FakeQuantize(scale, zero)(x), w, **options)


def uses_winograd(x, y, backend):
    nodes = (node for group in plan_of([x], [y], backend).groups for node in group.nodes)
    return "WinogradForward" in {type(node.op).__name__ for node in nodes}


def test_levels_round_to_even_and_saturate(backend):
    x, values = leaf(None), np.float32([0.25, 0.75, -0.25, 1.3, -9, 1e9, np.inf, -np.inf, np.nan])
    (levels,) = Graph([x], [Quantize(0.5, 3)(x)])(backend, values)
    assert levels.tolist() == [3, 5, 3, 6, 0, 255, 255, 0, 0]


def test_each_output_has_its_own_scale_of_weights(backend):
    w, values = leaf(3, 3), np.float32([[254, 3.1, -1], [-0.127, 0.0506, 0], [0, 0, 0]])
    (found,) = Graph([w], [FakeQuantizeWeights(0)(w)])(backend, values)
    np.testing.assert_allclose(found, [[254, 4, 0], [-0.127, 0.051, 0], [0, 0, 0]], 1e-6)
    assert_array_equal(FakeQuantizeWeights(0).reference(values), found)


@settings(max_examples=36)
@given(machines, convolutions(st.sampled_from([1, 2, 3, 8, 17, 35]), 14), zeros)
def test_any_convolution_is_exact(machine, case, zero):
    rng, case = np.random.default_rng(0), dict(case)
    weights, sizes = whole_weights(rng, case.pop("filters")), case.pop("sizes")
    channels, symbolic = weights.shape[1] * case["group"], case.pop("symbolic")
    x = images(channels, sizes[0], symbolic)
    y = convolved(x, weights, zero, **case)
    graph, kernels = Graph([x], [y]), cpu_backend(machine)
    exact = [REFERENCE] if uses_winograd(x, y, kernels) else [REFERENCE, kernels]
    for batch, *size in sizes[: None if symbolic else 1]:
        values = rng.integers(256, size=(batch, channels, *size)) - zero
        expected = formulas.conv(values, weights.astype(int), **case)
        for backend in exact:
            assert_array_equal(graph(backend, values.astype(np.float32))[0], expected)


@every_machine
@pytest.mark.parametrize(("group", "zero"), [(1, 0), (1, 255), (700, 9)])
def test_the_largest_products_do_not_saturate(machine, group, zero):
    weights = np.full((700, 700 // group, 3, 3), 127, np.float32)[: max(group, 18)]
    weights[1::2] *= -1
    x, values = leaf(1, 700, 4, 4), np.full((1, 700, 4, 4), 255 - zero if zero < 255 else -255)
    graph = Graph([x], [convolved(x, weights, zero, pad=1, group=group)])
    expected = formulas.conv(values, weights.astype(int), pad=1, group=group).astype(np.float32)
    assert_array_equal(graph(cpu_backend(machine), values.astype(np.float32))[0], expected)


@pytest.mark.parametrize("zero", [0, 100])
def test_without_vnni_winograd_is_faster_and_nearly_exact(zero, rng):
    x, weights = leaf(4, 48, 24, 24), whole_weights(rng, (48, 48, 3, 3))
    y, backend = convolved(x, weights, zero, pad=1), cpu_backend(INT8_MACHINES["avx2"])
    assert uses_winograd(x, y, backend)
    values = rng.integers(256, size=x.shape) - zero
    expected = formulas.conv(values, weights.astype(int), pad=1)
    assert_close(Graph([x], [y])(backend, values.astype(np.float32))[0], expected * 1.0, 1e-5)


@settings(max_examples=14)
@given(machines, st.sampled_from([1, 5, 64, 4501]), st.sampled_from([1, 19, 70]), zeros)
def test_any_product_is_exact(machine, depth, width, zero):
    rng, x = np.random.default_rng(0), leaf(None, depth)
    weights = whole_weights(rng, (depth, width), 1)
    graph = Graph([x], [FakeQuantize(1, zero)(x) @ FakeQuantizeWeights(1)(dg.constant(weights))])
    for rows in (1, 13, 0):
        values = rng.integers(256, size=(rows, depth)) - zero
        expected = (values @ weights.astype(int)).astype(np.float32)
        assert_array_equal(graph(cpu_backend(machine), values.astype(np.float32))[0], expected)


def blocks(x, rng):
    """A pooling, a residual sum with a projection, a depthwise layer, Concat, and an average."""

    def layer(x, outputs, kernel, scale, zero=0, group=1):
        weights = normal(rng, outputs, x.shape[1] // group, kernel, kernel)
        weights /= np.sqrt(weights[0].size)
        y = convolved(x, weights, zero, scale, pad=kernel // 2, group=group)
        gain, shift = (dg.constant(normal(rng, 1, outputs, 1, 1) / 4 + mean) for mean in (1, 0))
        return y * gain + shift

    x = ops.max_pool(ops.relu(layer(x, 12, 3, 0.03, 120)), 2, stride=2)
    skip = FakeQuantize(0.05, 128)(layer(x, 24, 1, 0.02))
    x = ops.relu(skip + layer(ops.relu(layer(x, 12, 3, 0.02, group=12)), 24, 1, 0.03))
    pooled = ops.avg_pool(FakeQuantize(0.04, 0)(x), 3, pad=1)
    x = ops.concat([ops.relu(layer(x, 9, 3, 0.04)), ops.relu(layer(pooled, 7, 1, 0.04))], 1)
    return layer(x, 5, 1, 0.05)


@every_machine
def test_a_net_has_the_same_bits_as_in_the_reference(machine, rng):
    x = leaf(None, 3, None, None)
    graph, values = Graph([x], [blocks(x, rng)]), normal(rng, 2, 3, 14, 18)
    assert_array_equal(graph(cpu_backend(machine), values)[0], graph(REFERENCE, values)[0])


def test_only_levels_are_stored_between_the_layers(rng):
    x = leaf(2, 3, 14, 18)
    y = blocks(x, rng)
    plan = plan_of([x], [y], cpu_backend(INT8_MACHINES["avx512vnni"]))
    pictures = [t for t in plan.arena.tensors if t.ndim == 4 and t.shape[0] == 2 and t.shape[2] > 3]
    # Words of levels are uint32. The last layer's result waits to be turned channels first.
    assert [t.shape for t in pictures if t.dtype.kind != "u"] == [y.shape]
    assert sum(t.dtype == UINT8 for t in pictures) >= 8


@pytest.mark.filterwarnings("ignore:no kernels")
def test_with_no_instruction_the_levels_are_multiplied_in_float32(compiled, rng):
    x = leaf(2, 3, 14, 18)
    graph, values = Graph([x], [blocks(x, rng)]), normal(rng, *x.shape)
    backend = cpu_backend(MACHINES[1]) if compiled.name == "cpu" else compiled
    assert_close(graph(backend, values)[0], graph(REFERENCE, values)[0], 0.02)


def evaluated(y, values):
    for node in ancestors([y]):
        if node.op:
            values[node] = np.asarray(node.op.reference(*map(values.get, node.inputs)), node.dtype)
    return values[y]


@pytest.mark.parametrize("rule", integers.INTEGER_RULES, ids=lambda x: x.replace.__name__)
def test_each_rewrite_applies_and_keeps_the_value(rule, rng):
    x, values = leaf(2, 3, 14, 18), normal(rng, 2, 3, 14, 18)
    y = ops.max_pool(FakeQuantize(0.04, 99)(blocks(x, rng)), 2)[:, 1:].transpose((0, 1, 3, 2))
    y = y.reshape((2, -1)) @ FakeQuantizeWeights(1)(dg.constant(normal(rng, 192, 40)))
    y = FakeQuantize(0.5, 128)(FakeQuantize(0.5, 128)(y))
    y = y @ FakeQuantizeWeights(0)(dg.constant(normal(rng, 8, 40))).T
    given = {c: constant_leaf(c) for c in leaves([y], {x})}
    arrays = {x: values} | {c: c.get_value() for c in given}
    arrays |= {new: arrays[c] for c, new in given.items()}
    others = [each for each in SIMPLIFICATIONS if each is not rule]
    without, applied = (
        rewrite([y], [*EXPANSIONS, *on], given)[0] for on in (others, SIMPLIFICATIONS)
    )
    assert [n.op for n in ancestors([applied])] != [n.op for n in ancestors([without])]
    for rewritten in (without, applied):  # a value near a boundary may take the next level
        gaps = np.abs(evaluated(rewritten, dict(arrays)) - evaluated(y, dict(arrays)))
        assert gaps.max() <= 0.5 and gaps.mean() < 0.05


@pytest.mark.parametrize("machine", MACHINES[1:4])
def test_a_last_single_lane_is_stored_in_its_own_width(machine, rng):
    """LLVM 22 stores it in the width from which it was narrowed, past the end."""
    x, whole = leaf(17), leaf(17, dtype="int32")
    graph = Graph([x, whole], [Quantize(0.1, 0)(x), (whole * whole).astype("uint8")])
    graph.check(cpu_backend(machine), normal(rng, 17), np.arange(17, dtype=np.int32))

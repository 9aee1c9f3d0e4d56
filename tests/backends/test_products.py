"""Convolution, pooling and matmul at any geometry, on every kind of processor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for
from tests.support import formulas
from tests.support.graphs import (
    MACHINES,
    REFERENCE,
    Graph,
    assert_close,
    cpu_backend,
    leaf,
    machine_id,
    normal,
)
from tests.support.products import check_all_passes, check_convolution, convolutions, images, pairs

machines = st.sampled_from(MACHINES)
every_machine = pytest.mark.parametrize("machine", MACHINES, ids=machine_id)


@settings(max_examples=40)
@given(machines, convolutions(st.sampled_from([1, 2, 3, 8, 17, 35]), 14))
def test_any_convolution(machine, case):
    check_convolution(cpu_backend(machine), **case)


@pytest.mark.gpu
@settings(max_examples=15)
@given(convolutions(st.integers(1, 3), 4))
def test_any_convolution_on_the_gpu(case):
    check_convolution(backend_for(Device("gpu")), **case)


@every_machine
def test_direct_convolution(machine):
    sizes = [(3, 21, 17), (1, 2, 1), (1, 150, 90), (0, 5, 5)]
    kinds = check_convolution(cpu_backend(machine), (19, 9, 4, 3), sizes, stride=(2, 1), pad=1)
    assert kinds >= {"DirectForward", "DirectDataGrad", "DirectFilterGrad"}


@every_machine
@pytest.mark.parametrize("first", [(1, 3, 3), (1, 17, 17), (2, 30, 30)])
def test_convolution_with_several_sheets_of_filters(machine, first):
    """The first size decides whether threads share out the filters or the pixels."""
    sizes = [first, (3, 13, 11), (1, 1, 1), (0, 2, 2)]
    assert "DirectForward" in check_convolution(cpu_backend(machine), (767, 200, 1, 1), sizes)


@pytest.mark.parametrize(
    ("machine", "filters", "pad"),
    [
        (MACHINES[0], (21, 18, 3, 3), 0),
        (MACHINES[1], (17, 22, 5, 5), 2),
        (MACHINES[2], (35, 70, 3, 3), (3, 1)),
        (MACHINES[3], (50, 20, 5, 5), (0, 5)),
        (MACHINES[4], (67, 65, 3, 3), 1),
    ],
)
def test_winograd_convolution(machine, filters, pad):
    sizes = [(16, 24, 24), (3, 13, 6), (1, 5, 5), (0, 5, 5)]
    kinds = check_convolution(cpu_backend(machine), filters, sizes, tolerance=2e-4, pad=pad)
    assert kinds >= {"WinogradForward", "WinogradFilterGrad"}
    assert not any(kind.startswith("Direct") for kind in kinds)


@pytest.mark.parametrize(
    ("machine", "options"),
    [
        (MACHINES[0], {"dilation": 2, "pad": 2}),
        (MACHINES[2], {"dilation": 3, "pad": (7, 1)}),
        (MACHINES[1], {"group": 2, "pad": 1}),
    ],
)
def test_dilated_and_grouped_winograd(machine, options):
    sizes, filters = [(16, 24, 24), (2, 13, 6), (1, 1, 5)], (78, 41, 3, 3)
    kinds = check_convolution(cpu_backend(machine), filters, sizes, tolerance=2e-4, **options)
    assert kinds >= {"WinogradForward", "WinogradFilterGrad"}
    assert not any(kind.startswith("Direct") for kind in kinds)


@pytest.mark.parametrize("machine", MACHINES[::2], ids=machine_id)
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_convolution(machine, multiplier):
    sizes, filters = [(2, 11, 9), (1, 1, 1)], (19 * multiplier, 1, 3, 3)
    check_convolution(cpu_backend(machine), filters, sizes, stride=2, pad=1, group=19)


@settings(max_examples=15)
@given(machines, st.sampled_from([2, 16, 21]), convolutions(st.just(1), 14))
def test_any_depthwise_convolution(machine, channels, case):
    case |= {"filters": (channels, 1, *case["filters"][2:]), "group": channels}
    kinds = check_convolution(cpu_backend(machine), **case)
    assert kinds >= {"DepthwiseForward", "DepthwiseFilterGrad"}


@pytest.mark.parametrize("machine", MACHINES[::3], ids=machine_id)
def test_winograd_filters_too_large_to_store(machine):
    sizes = [(4, 8, 8), (1, 3, 5)]
    kinds = check_convolution(cpu_backend(machine), (261, 259, 3, 3), sizes, tolerance=2e-4, pad=1)
    assert "WinogradForward" in kinds
    assert "WinogradFilters" not in kinds


@st.composite
def poolings(draw):
    kernel = draw(pairs(1, 4))
    pad = tuple(draw(st.integers(0, k - 1)) for k in kernel)
    options = {"kernel": kernel, "stride": draw(pairs(1, 4)), "pad": pad}
    size = [max(k - 2 * p, 1) + draw(st.integers(0, 8)) for k, p in zip(kernel, pad, strict=True)]
    kind = draw(st.sampled_from(["max", "avg"]))
    return kind, size, options | {"ceil_mode": draw(st.booleans())}


def check_pooling(backend, channels, symbolic, kind, size, options):
    def build(x):
        return getattr(ops, f"{kind}_pool")(x, **options)

    x, shape = images(channels, (2, *size), symbolic), (2, channels, *size)
    check_all_passes(backend, build, [x], [[shape]])
    array = normal(np.random.default_rng(0), *shape)
    assert_close(Graph([x], [build(x)])(REFERENCE, array)[0], formulas.pool(array, kind, **options))


@settings(max_examples=30)
@given(machines, st.sampled_from([1, 3, 16, 21]), st.booleans(), poolings())
def test_any_pooling(machine, channels, symbolic, case):
    check_pooling(cpu_backend(machine), channels, symbolic, *case)


@pytest.mark.gpu
@settings(max_examples=15)
@given(st.booleans(), poolings())
def test_any_pooling_on_the_gpu(symbolic, case):
    check_pooling(backend_for(Device("gpu")), 2, symbolic, *case)


def test_the_first_of_equal_maxima_gets_the_gradient(backend):
    x = leaf(1, 1, 2, 3)
    graph = Graph([x], [dg.grad(ops.max_pool(x, 2), x)])
    assert graph(backend, np.ones(x.shape, "f4"))[0].ravel().tolist() == [1, 1, 0, 0, 0, 0]


@settings(max_examples=25)
@given(machines, st.tuples(*[st.sampled_from([0, 1, 2, 7, 16, 33, 130])] * 3), st.booleans())
def test_matmul_of_known_sizes(machine, sizes, transposed):
    m, k, n = sizes
    shapes = [(m, k), (n, k) if transposed else (k, n)]
    inputs = [leaf(*shape) for shape in shapes]
    check_all_passes(
        cpu_backend(machine), lambda a, b: a @ (b.T if transposed else b), inputs, [shapes]
    )


@every_machine
def test_matmul_of_any_size(machine):
    sizes = [(67, 130, 97), (1, 1, 1), (300, 3, 5), (0, 4, 4), (4, 0, 4), (4, 4, 0), (2, 999, 17)]
    inputs, shapes = [leaf(None, None), leaf(None, None)], [[(m, k), (k, n)] for m, k, n in sizes]
    assert "TiledMatMul" in check_all_passes(
        cpu_backend(machine), lambda a, b: a @ b, inputs, shapes
    )


@every_machine
def test_a_few_rows_times_a_transpose(machine):
    inputs = [leaf(symbol("rows", 1), 131), leaf(70, 131)]
    shapes = [[(rows, 131), (70, 131)] for rows in (1, 0, 6, 41)]
    assert "DotProducts" in check_all_passes(
        cpu_backend(machine), lambda a, b: a @ b.T, inputs, shapes
    )


@settings(max_examples=25)
@given(
    machines,
    st.tuples(*[st.sampled_from([1, 3, 5, 16, 17, 70])] * 3),
    st.permutations(range(3)),
    st.booleans(),
)
def test_a_map_over_operands_in_two_orders(machine, shape, axes, symbolic):
    x = leaf(*(symbol("size", n) if symbolic else n for n in shape))
    y = leaf(*x.transpose(axes).shape)
    rng = np.random.default_rng(0)
    a, b = normal(rng, *shape), normal(rng, *(shape[axis] for axis in axes))
    (result,) = Graph([x, y], [x.transpose(axes) - y])(cpu_backend(machine), a, b)
    np.testing.assert_array_equal(result, a.transpose(axes) - b)


@every_machine
def test_products_over_many_rows(machine):
    inputs = [leaf(symbol("rows", 300), 277), leaf(277, 135)]
    shapes = [[(rows, 277), (277, 135)] for rows in (700, 129, 1, 0)]
    assert "OuterProducts" in check_all_passes(
        cpu_backend(machine), lambda a, b: a @ b, inputs, shapes
    )


@pytest.mark.parametrize("machine", MACHINES[::3], ids=machine_id)
def test_pointwise_convolution(machine):
    sizes = [(3, 11, 9), (1, 1, 1), (0, 2, 2)]
    assert "OuterProducts" in check_convolution(cpu_backend(machine), (37, 50, 1, 1), sizes)

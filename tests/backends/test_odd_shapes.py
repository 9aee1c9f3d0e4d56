"""The kernels for shapes that the usual tiles serve badly, against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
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
from tests.support.products import check_all_passes, check_convolution, images

machines = st.sampled_from(MACHINES)
some_machines = pytest.mark.parametrize("machine", MACHINES[2:4], ids=machine_id)


@some_machines
@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((1, 3, 5, 4), {"pad": (2, 1)}),
        ((6, 1, 7, 7), {"group": 3, "stride": 2, "pad": 3}),
        ((2, 2, 3, 5), {"dilation": (3, 2), "pad": (1, 5)}),
    ],
)
def test_few_channels_take_vectors_along_the_rows(machine, filters, options):
    sizes = [(2, 40, 131), (1, 9, 9), (3, 7, 35), (0, 9, 9)]
    kinds = check_convolution(cpu_backend(machine), filters, sizes, **options)
    assert kinds >= {"PlanarForward", "PlanarFilterGrad"}


@some_machines
def test_a_dilation_wider_than_the_image(machine):
    sizes = [(1, 9, 11), (2, 30, 17), (1, 1, 1)]
    check_convolution(cpu_backend(machine), (20, 17, 3, 3), sizes, dilation=12, pad=12)


@settings(max_examples=8)
@given(
    machines,
    st.sampled_from([(4, 3, 1), (18, 9, 2), (5, 1, 5)]),
    *[st.tuples(*[st.integers(low, high)] * 3) for low, high in ((1, 3), (1, 3), (0, 2), (1, 2))],
)
def test_any_convolution_of_volumes(machine, widths, kernel, stride, pad, dilation):
    outputs, channels, group = widths
    filters, shape = (outputs, channels, *kernel), (2, channels * group, 6, 5, 7)
    kinds = check_all_passes(
        cpu_backend(machine),
        lambda x, w: ops.conv(x, w, stride=stride, pad=pad, dilation=dilation, group=group),
        [leaf(None, *shape[1:]), leaf(*filters)],
        [[shape, filters]],
    )
    assert not any(kind.startswith("Conv") for kind in kinds)


@some_machines
@pytest.mark.parametrize(
    ("sizes", "transposed", "kernel"),
    [
        ((2, 301, 270), False, "CombinedRows"),
        ((1, 30_001, 19), False, "CombinedRows"),
        ((3, 40_003, 5), True, "DotProducts"),
        ((150, 301, 1), False, "DotProducts"),
    ],
)
def test_thin_products(machine, sizes, transposed, kernel):
    m, k, n = sizes
    right = (n, k) if transposed else (k, n)
    assert kernel in check_all_passes(
        cpu_backend(machine),
        lambda a, b: a @ (b.T if transposed else b),
        [leaf(symbol("rows", m), k), leaf(*right)],
        [[(rows, k), right] for rows in (m, 7, 0)],
    )


@settings(max_examples=14)
@given(
    machines,
    st.sampled_from(["max", "avg"]),
    st.sampled_from([3, 17]),
    st.tuples(*[st.sampled_from([1, 6, 13, 19])] * 2),
    st.tuples(*[st.sampled_from([1, 2, 9])] * 2),
    st.booleans(),
)
def test_large_pooling_windows(machine, kind, channels, kernel, stride, padded):
    options = {"kernel": kernel, "stride": stride, "pad": [k // 2 * padded for k in kernel]}
    x, shape = images(channels, (2, 19, 19), symbolic=padded), (2, channels, 19, 19)
    y = getattr(ops, f"{kind}_pool")(x, **options)
    # Ties, of which the first must get the gradient.
    array = np.random.default_rng(0).integers(40, size=shape).astype(np.float32)
    graph = Graph([x], [y, dg.grad(y * y, x)])
    graph.check(cpu_backend(machine), array)
    assert_close(graph(REFERENCE, array)[0], formulas.pool(array, kind, **options))


@settings(max_examples=14)
@given(
    machines,
    st.tuples(*[st.sampled_from([1, 3, 37])] * 3),
    st.integers(0, 2),
    st.sampled_from([0, 1, 50]),
    st.booleans(),
)
def test_gathers_and_scatters_along_any_axis(machine, shape, axis, count, per_element):
    rng, x = np.random.default_rng(0), leaf(*shape)
    places = (*shape[:axis], count, *shape[axis + 1 :]) if per_element else (count,)
    indices = leaf(*places, dtype="int64")
    y = (ops.take_along_axis if per_element else ops.take)(x, indices, axis)
    graph = Graph([x, indices], [y, dg.grad(y * y, x)])
    graph.check(cpu_backend(machine), normal(rng, *shape), rng.integers(shape[axis], size=places))


@settings(max_examples=12)
@given(
    machines,
    st.sampled_from([1, 2, 40, 300]),
    st.sampled_from(["float32", "int32", "float64"]),
    st.booleans(),
    st.booleans(),
)
def test_top_k_of_long_rows_with_ties(machine, k, dtype, last_wins, rising):
    x, array = leaf(3, 1003, dtype=dtype), np.random.default_rng(0).integers(-90, 90, (3, 1003))
    array = (np.sort(array) if rising else array).astype(dtype)
    graph = Graph([x], ops.top_k(x, k, last_wins=last_wins))
    values, indices = graph(cpu_backend(machine), array)
    order = np.argsort(-(array[:, ::-1] if last_wins else array), 1, kind="stable")[:, :k]
    assert_array_equal(indices, 1002 - order if last_wins else order)
    assert_array_equal(values, -np.sort(-array)[:, :k])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_sorting_a_length_that_is_a_difference_or_a_remainder(dtype, rng):
    x, y = leaf(None, dtype=dtype), leaf(None)
    graph = Graph([x, y], [ops.argsort(x[y.shape[0] :]), ops.argsort(x[: x.shape[0] % 255])])
    backend = cpu_backend(MACHINES[0])
    for length in (3, 4, 5, 12, 130, 131, 254):
        array = rng.permutation(length).astype(dtype)
        tail, whole = graph(backend, array, np.zeros(3, np.float32))
        assert_array_equal(tail, np.argsort(array[3:]))
        assert_array_equal(whole, np.argsort(array))

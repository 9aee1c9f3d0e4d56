"""Products and convolutions in 16 bits: the reference against float64, and kernels against that."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
from dragonlite.runtime.image import warn_of_float32
from tests.support import formulas
from tests.support.graphs import MACHINES, REFERENCE, Graph, assert_close, cpu_backend, leaf, normal
from tests.support.narrow import BFLOAT16_MACHINES, to_bfloat16
from tests.support.products import check_all_passes, check_convolution, convolutions

machines = st.sampled_from(list(BFLOAT16_MACHINES.values()))
every_machine = pytest.mark.parametrize(
    "machine", BFLOAT16_MACHINES.values(), ids=BFLOAT16_MACHINES
)


@pytest.mark.parametrize(
    ("precision", "rounded"), [("bfloat16", to_bfloat16), ("float16", np.float16)]
)
def test_the_reference_rounds_the_factors_and_not_the_sums(precision, rounded, rng):
    x, w = leaf(2, 40, 5, 5), leaf(3, 40, 3, 3)
    with dg.precision_scope(precision):
        graph = Graph([x, w], [ops.conv2d(x, w), x.reshape((2, -1)) @ x.reshape((-1, 2))])
    arrays = normal(rng, *x.shape), normal(rng, *w.shape)
    a, b = (rounded(array).astype(float) for array in arrays)
    expected = formulas.conv(a, b), a.reshape(2, -1) @ a.reshape(-1, 2)
    for found, wanted in zip(graph(REFERENCE, *arrays), expected, strict=True):
        assert_close(found, wanted, 2e-6)


@every_machine
def test_numbers_round_to_the_nearest_and_ties_to_even(machine, rng):
    bits = rng.integers(1 << 23, 255 << 23, 500, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    odd = np.array([0x7F800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF, 0], np.uint32)
    values = np.concatenate([bits, ties, ties | 1 << 31, odd]).view(np.float32)[:, None]
    x, one = leaf(None, 1), leaf(1, 1)
    with dg.precision_scope("bfloat16"):
        graph = Graph([x, one], [x @ one])
    (found,) = graph(cpu_backend(machine), values, np.ones((1, 1), np.float32))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, to_bfloat16(values))


@settings(max_examples=20)
@given(machines, convolutions(st.sampled_from([1, 2, 3, 8, 17, 35]), 14))
def test_any_convolution(machine, case):
    with dg.precision_scope("bfloat16"):
        check_convolution(cpu_backend(machine), **case)


@every_machine
@pytest.mark.parametrize(
    ("filters", "options", "kernel"),
    [
        ((83, 7, 4, 3), {"stride": (2, 1), "pad": 1}, "DirectDataGrad"),
        ((70, 37, 1, 1), {}, "OuterProducts"),
        ((21, 1, 3, 3), {"group": 21, "stride": 2, "pad": 1}, "DepthwiseFilterGrad"),
    ],
)
def test_each_kernel(machine, filters, options, kernel):
    sizes = [(3, 21, 17), (1, 4, 3), (0, 5, 5)]
    with dg.precision_scope("bfloat16"):
        assert kernel in check_convolution(cpu_backend(machine), filters, sizes, **options)


def test_winograd_takes_rounded_factors_where_it_is_faster():
    backend, sizes = cpu_backend(BFLOAT16_MACHINES["avx512bf16"]), [(16, 24, 24), (1, 5, 6)]
    with dg.precision_scope("bfloat16"):
        kinds = check_convolution(backend, (64, 64, 3, 3), sizes, tolerance=2e-4, pad=1)
    assert kinds >= {"WinogradForward", "WinogradFilterGrad"}


@every_machine
def test_a_convolution_that_has_no_tuned_kernel(machine):
    shapes = (2, 3, 4, 5, 4), (2, 3, 2, 2, 3)
    with dg.precision_scope("bfloat16"):
        check_all_passes(cpu_backend(machine), ops.conv, [leaf(*x) for x in shapes], [shapes])


@settings(max_examples=14)
@given(
    machines,
    st.tuples(*[st.sampled_from([1, 2, 7, 33, 70, 259])] * 3),
    st.tuples(*[st.booleans()] * 5),
)
def test_any_product(machine, sizes, choices):
    *turned, stacked, free_rows, free_depth = choices
    m, k = (symbol("n", n) if free else n for n, free in zip(sizes, choices[3:], strict=False))

    def shapes(m, k):
        both = (m, k), (k, sizes[2])
        return [(2,) * stacked + x[:: -1 if t else 1] for x, t in zip(both, turned, strict=True)]

    def build(*factors):
        axes = (0, 2, 1) if stacked else (1, 0)
        a, b = (x.transpose(axes) if t else x for x, t in zip(factors, turned, strict=True))
        return a @ b

    others = shapes(3 if free_rows else m, 5 if free_depth else k)
    with dg.precision_scope("bfloat16"):
        inputs = [leaf(*shape) for shape in shapes(m, k)]
        check_all_passes(cpu_backend(machine), build, inputs, [shapes(*sizes[:2]), others])


@every_machine
def test_a_factor_that_starts_inside_a_word(machine):
    shapes = (9, 23), (20, 5)
    with dg.precision_scope("bfloat16"):
        inputs = [leaf(*shape) for shape in shapes]
        check_all_passes(cpu_backend(machine), lambda a, b: a[:, 1:21] @ b, inputs, [shapes])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_with_no_instruction_it_is_float32_and_says_so_once(precision, rng):
    x, values = leaf(9, 9), normal(rng, 9, 9)
    with dg.precision_scope(precision):
        graphs = Graph([x], [x @ x]), Graph([x], [x.T @ x])
    warn_of_float32.cache_clear()
    with pytest.warns(UserWarning, match=f"faster in {precision}") as caught:
        found = [graph(cpu_backend(MACHINES[2]), values)[0] for graph in graphs]
    assert len(caught) == 1
    assert_close(found[0], values @ values)

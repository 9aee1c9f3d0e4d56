"""Arithmetic against NumPy, in every dtype: promotion, broadcasting and the extreme values."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dragonlite as dg
from dragonlite.errors import ArgumentError, DTypeError

DTYPES = ["float32", "float64", "int32", "int64", "uint8", "bool"]
NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lt le gt ge".split()  # noqa: SIM905


def working_type(name, a, b):
    """NumPy's promotion, with the differences that docs/operators.md lists."""
    typed = [x.dtype for x in (a, b) if isinstance(x, np.ndarray)]
    plain = [x for x in (a, b) if not isinstance(x, np.ndarray)]
    if floats := [dtype for dtype in typed if dtype.kind == "f"]:
        return np.result_type(*floats)
    if name == "truediv" or any(isinstance(x, float) for x in plain):
        return np.dtype("float32")
    dtype = np.result_type(*typed)
    numbers = [x for x in plain if not isinstance(x, bool)]
    if dtype.kind == "b":
        return np.dtype("int64") if numbers or name in ("floordiv", "mod", "pow") else dtype
    return np.dtype("int64") if dtype == "uint8" and any(x > 255 for x in numbers) else dtype


@st.composite
def operands(draw):
    shapes = draw(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0))
    a, b = (
        draw(arrays.arrays("int8", shape, elements=st.integers(0, 6))).astype(
            draw(st.sampled_from(DTYPES))
        )
        for shape in shapes.input_shapes
    )
    b = draw(st.sampled_from([b, b, True, 3, 300, 0.5]))
    return draw(st.permutations([a, b]))


@settings(max_examples=400)
@given(st.sampled_from(NAMES), operands(), st.sampled_from([(0, 1), (0,), (1,)]))
def test_operators_promote_and_broadcast_as_numpy_does(reference, name, pair, symbolic):
    apply, dtype = getattr(operator, name), working_type(name, *pair)
    places = [i for i, x in enumerate(pair) if isinstance(x, np.ndarray)]
    places = [i for i in places if i in symbolic] or places
    tensors = [dg.constant(x) if i in places else x for i, x in enumerate(pair)]
    try:
        with np.errstate(all="ignore"):
            expected = np.asarray(apply(*(np.asarray(x, dtype) for x in pair)))
    except TypeError:
        with pytest.raises(DTypeError):
            apply(*tensors)
        return
    y = apply(*tensors)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(dg.function([], y)(), expected, 1e-6)


def extremes(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype.startswith("float"):
        return [0, 1, -1, 0.1, -0.3, 7.5, -6, 3, 1e30, -1e-30, np.inf, -np.inf, np.nan]
    limits = np.iinfo(dtype)
    small = [0, 1, 2, 7, -1, -2, -7]
    return [limits.min, limits.max, limits.max - 1] + [x for x in small if x >= limits.min]


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_divide_extreme_values_as_numpy_does(dtype, compiled):
    a, b = np.array(list(itertools.product(extremes(dtype), repeat=2)), dtype).T

    def results(x, y):
        return [x // y, x % y, abs(x), x.min(), (x < y).astype(dtype)]

    x, y = dg.constant(a), dg.constant(b)
    with np.errstate(all="ignore"):
        for actual, expected in zip(dg.function([], results(x, y))(), results(a, b), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integer_powers_wrap_and_round_towards_zero(dtype, backend):
    pairs = list(itertools.product(extremes(dtype), repeat=2))
    a, b = np.array(pairs, dtype).T
    exact = [pow(p, abs(q), 2**64) if q >= 0 or abs(p) == 1 else 0 for p, q in pairs]
    actual = dg.function([], dg.constant(a) ** dg.constant(b))()
    np.testing.assert_array_equal(actual, np.array(exact, "uint64").astype(dtype), strict=True)


def test_a_fixed_negative_power_of_integers_is_refused():
    with pytest.raises(ArgumentError, match=r"write the exponent as -1\.0"):
        dg.constant([2]) ** -1


@settings(max_examples=100)
@given(
    arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=4, min_side=0),
    st.sampled_from(DTYPES),
)
def test_matmul_follows_numpy(reference, shapes, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 4, shape).astype(dtype) for shape in shapes.input_shapes)
    y = dg.constant(a) @ b
    assert y.shape == shapes.result_shape
    np.testing.assert_array_equal(dg.function([], y)(), a @ b, strict=True)

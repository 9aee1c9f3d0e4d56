"""Views address the same elements as NumPy's."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.compiler.layout import View
from tests.support.graphs import leaf


@st.composite
def strided_arrays(draw):
    """An array whose elements are their own offsets."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    array = np.arange(math.prod(shape)).reshape(shape)
    array = array[tuple(slice(draw(st.sampled_from([0, 0, 0, n // 2])), None) for n in shape)]
    if draw(st.booleans()):
        array = np.broadcast_to(array, [2 if n == 1 else n for n in array.shape])
    return array.transpose(draw(st.permutations(range(array.ndim))))


@st.composite
def factorizations(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return (*shape, count)


@settings(max_examples=400)
@given(strided_arrays(), st.data())
def test_a_reshape_is_free_exactly_when_it_is_in_numpy(array, data):
    shape = data.draw(factorizations(array.size))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    view = View(leaf(), array.shape, strides, int(array.flat[0])).reshaped(shape)
    expected = array.reshape(shape)
    assert (view is not None) == np.shares_memory(array, expected)
    if view:
        offsets = view.offset + np.tensordot(view.strides, np.indices(shape), 1)
        np.testing.assert_array_equal(offsets, expected)

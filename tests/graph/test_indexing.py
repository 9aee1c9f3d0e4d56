"""Indexing and assignment against NumPy, with fixed, symbolic and undeclared shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import ArgumentError, BadIndexError, DTypeError, ShapeError

DTYPES = ["float32", "float64", "int32", "int64", "uint8", "bool"]
BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 1, -1, 2, -2, 3, -5]))


@st.composite
def indexed_arrays(draw):
    """An array, and an index that NumPy accepts for it."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    common = draw(st.sampled_from([(2,), (3, 1), (2, 3), (0,)]))
    index, axis, has_arrays, has_mask = [], 0, False, False
    while axis < len(shape) and draw(st.integers(0, 7)):
        kind, size = draw(st.sampled_from("ssiiaamn.")), shape[axis]
        places = st.integers(-size, max(size - 1, 0))
        if kind == "n":
            index.append(None)
        elif kind == "." and not any(entry is ... for entry in index):
            index.append(...)
            axis += draw(st.integers(0, len(shape) - axis))
        elif kind == "m" and not (has_arrays or has_mask):
            covered = shape[axis : axis + draw(st.integers(0, 2))]
            index.append(draw(arrays.arrays(bool, covered)))
            axis, has_mask = axis + len(covered), True
        else:
            if kind == "a" and size and not has_mask:
                dims = common[draw(st.integers(0, len(common) - 1)) :]
                index.append(draw(arrays.arrays("int64", dims, elements=places)))
                has_arrays = True
            else:
                index.append(draw(places if kind == "i" and size else SLICES))
            axis += 1
    if any(entry is ... for entry in index):
        index += [slice(None)] * (len(shape) - axis)
    values = (np.arange(np.prod(shape, dtype=int)) * 7 % 251).reshape(shape)
    return values.astype(draw(st.sampled_from(DTYPES))), tuple(index)


def declared(array, style):
    shapes = {"fixed": array.shape, "symbolic": (None,) * array.ndim, "unknown": None}
    return dg.Tensor(shape=shapes[style], dtype=array.dtype)


STYLES = st.sampled_from(["fixed", "symbolic", "unknown"])


def check(array, index, style, as_tensors):
    x = declared(array, style)
    symbolic = tuple(
        dg.constant(entry) if as_tensors and isinstance(entry, np.ndarray) else entry
        for entry in index
    )
    expected, assigned = array[index], array.copy()
    values = (np.arange(expected.size).reshape(expected.shape) % 5).astype(array.dtype)
    assigned[index] = values
    v = declared(values, style)
    taken, changed = dg.function([x, v], [x[symbolic], ops.assign(x, symbolic, v)])(array, values)
    np.testing.assert_array_equal(taken, expected, strict=True)
    np.testing.assert_array_equal(changed, assigned, strict=True)


@settings(max_examples=300)
@given(indexed_arrays(), STYLES, st.booleans())
def test_reading_and_assigning_follow_numpy(reference, case, style, as_tensors):
    check(*case, style, as_tensors)


@settings(max_examples=20)
@given(indexed_arrays(), STYLES, st.booleans())
def test_compiled_reading_and_assigning_follow_numpy(compiled, case, style, as_tensors):
    check(*case, style, as_tensors)


@settings(max_examples=80)
@given(SLICES)
def test_one_graph_slices_every_length(reference, cut):
    x = dg.Tensor(shape=(None,))
    run = dg.function([x], x[cut])
    for length in range(9):
        assert run(np.arange(length)).tolist() == list(range(length))[cut]


def test_symbolic_sizes_serve_as_indices(reference):
    x, y = dg.Tensor(shape=(None,)), dg.Tensor(shape=(None,))
    (n,), (m,) = x.shape, y.shape
    run = dg.function([x, y], [x[:m], x[-m:], x[m - 3 :: -2], x[n // 2], x[1 - n]])
    for n, m in [(5, 0), (5, 2), (4, 9), (1, 3)]:
        row = list(range(n))
        expected = [row[:m], row[-m:], row[m - 3 :: -2], row[n // 2], row[1 - n]]
        assert [value.tolist() for value in run(row, np.zeros(m))] == expected


def test_an_index_tensor_out_of_range_names_the_line(backend):
    x, i = dg.constant([1.0, 2.0, 3.0]), dg.Tensor(dtype="int64")
    run = dg.function([i], x[i])
    assert run([-3, 2]).tolist() == [1, 3]
    for bad in (3, -4, 2**40):
        with pytest.raises(BadIndexError, match=r"test_indexing\.py:\d+: index .* out of range"):
            run([0, bad])


@pytest.mark.parametrize("index", [3, -4, [0, 3]])
def test_a_fixed_index_is_checked_once_the_size_is_known(reference, index):
    x = dg.Tensor(shape=(None,))
    run = dg.function([x], x[index])
    assert np.all(run(np.ones(4)) == 1)
    with pytest.raises(ShapeError, match=r"test_indexing\.py:\d+: index .* which has size 3"):
        run(np.ones(3))


def test_a_fixed_first_axis_can_be_iterated(reference):
    x = dg.Tensor(shape=(2, None))
    first, second = x
    assert len(x) == 2
    assert dg.function([x], second - first)([[1, 2], [5, 9]]).tolist() == [4, 7]


@pytest.mark.parametrize("shape", [None, (), (None, 3)])
@pytest.mark.parametrize("use", [len, list])
def test_any_other_tensor_has_no_items(shape, use):
    with pytest.raises(DTypeError, match="no first axis of fixed size"):
        use(dg.Tensor("x", shape))


@pytest.mark.parametrize(
    ("index", "kind", "message"),
    [
        (2, BadIndexError, "index 2 is out of range for axis 0, which has size 2"),
        (np.s_[:, [0, -4]], BadIndexError, "index -4 is out of range for axis 1"),
        ((0, 0, 0), BadIndexError, "3 indices are too many"),
        ((..., ...), BadIndexError, "only one ellipsis"),
        (0.5, BadIndexError, "dtype float32"),
        ("a", BadIndexError, "str is not an index"),
        (np.ones(3, bool), BadIndexError, r"mask of shape \(3,\)"),
        (([0, 1], [0, 1, 2]), ShapeError, r"\(2,\) and \(3,\)"),
        (np.s_[::0], ArgumentError, "step is 0"),
        (np.s_[:1.5], DTypeError, "whole numbers"),
    ],
)
def test_bad_indices(index, kind, message):
    with pytest.raises(kind, match=rf"test_indexing\.py:\d+: .*{message}"):
        dg.Tensor(shape=(2, 3))[index]


def test_item_assignment_names_the_operators_to_use():
    with pytest.raises(TypeError, match=r"ops\.assign.*ops\.masked_assign"):
        dg.Tensor(shape=(2,))[0] = 1


@pytest.mark.parametrize("shape", [None, (None,)])
def test_results_of_masks_combine_whatever_their_length(shape, backend):
    x, y = dg.Tensor(shape=shape), dg.Tensor(shape=shape)
    kept = ops.dropout(x) > 0  # the phase makes the function build this part again
    cost = (x[kept] * y[kept]).sum()
    with dg.phase_scope("TEST"):
        run = dg.function([x, y], [x[kept], cost, dg.grad(cost, x)])
    assert [v.tolist() for v in run([1, -2, 3], [4, 5, 6])] == [[1, 3], 22, [4, 0, 6]]
    assert [v.tolist() for v in run([-1], [4])] == [[], 0, [0]]

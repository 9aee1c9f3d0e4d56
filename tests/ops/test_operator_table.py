"""Every operator: its value, its shape, its gradients, and its kernels against the reference.

The rows are in `cases/`. The first word of a row's name is the operator that it tests.
"""

import inspect
import os
import sys

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import Size, symbol
from dragonlite.graph.host import HostOp
from dragonlite.graph.scopes import Device
from dragonlite.graph.walk import ancestors
from dragonlite.runtime.devices import backend_for
from tests.ops.cases import arithmetic, array, loss, others, random, special, vision
from tests.ops.cases.case import H, N, W
from tests.support.graphs import MACHINES, REFERENCE, Graph, assert_close, cpu_backend, leaf

CASES = arithmetic.CASES | array.CASES | vision.CASES | loss.CASES | random.CASES | others.CASES
CASES |= special.CASES

SIZES = {N: 3, H: 7, W: 9}
# Lengths that leave partial vectors and tiles, a batch of one, and an empty batch.
AWKWARD = [{N: 37, H: 7, W: 9}, {N: 1, H: 10, W: 17}, {N: 0, H: 8, W: 5}]
AWKWARD_ON_A_GPU = [SIZES, *AWKWARD[1:]]  # the simulated one is slow

every_case = pytest.mark.parametrize("name", CASES)


def built(entry, floats, sizes):
    inputs = [leaf(*x.dims(sizes), dtype=x.dtype or floats) for x in entry.inputs]
    return inputs, entry.build(*inputs)


def varying(entry, inputs):
    pairs = zip(entry.inputs, inputs, strict=True)
    return [x for given, x in pairs if given.varies and x.dtype.kind == "f"]


def runner(inputs, outputs):
    """(backend, *arrays) -> arrays. Random streams stand still, so each call draws alike."""
    if not any(isinstance(node.op, HostOp) for node in ancestors(outputs)):
        return Graph(inputs, outputs)

    def run(backend, *arrays):
        with dg.device_scope(backend.name):
            return dg.function(inputs, outputs)(*arrays)

    return run


def check_value(entry, actual, arrays):
    with np.errstate(divide="ignore"):
        expected = np.asarray(entry.formula(*arrays))
    if entry.summary:
        actual, expected = entry.summary(actual, *arrays), expected.astype(float)
    assert_close(actual, expected, entry.tolerance)


@pytest.mark.parametrize("operator", ops.__all__)
def test_the_table_has_every_public_operator(operator):
    rows = [entry for name, entry in CASES.items() if name.split()[0] == operator]
    assert rows, f"add a row for {operator} to a file in tests/ops/cases"
    called, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        built(rows[0], "float64", SIZES)
    finally:
        sys.setprofile(before)
    assert inspect.unwrap(getattr(ops, operator)).__code__ in called


@every_case
def test_value_and_shape(name, rng):
    entry = CASES[name]
    arrays = [x.draw(rng, SIZES, "float64") for x in entry.inputs]
    inputs, y = built(entry, "float64", SIZES)
    (actual,) = runner(inputs, [y])(REFERENCE, *arrays)
    check_value(entry, actual, arrays)
    assert (y.dtype, y.ndim) == (actual.dtype, actual.ndim)
    on_host = any(isinstance(node.op, HostOp) for node in ancestors([y]))
    assert y.shape[on_host:] == actual.shape[on_host:]


@every_case
def test_value_when_no_shape_is_declared(name, rng, reference):
    entry = CASES[name]
    arrays = [x.draw(rng, SIZES, "float64") for x in entry.inputs]
    inputs = [dg.Tensor(dtype=array.dtype) for array in arrays]
    check_value(entry, dg.function(inputs, entry.build(*inputs))(*arrays), arrays)


@pytest.mark.parametrize(
    ("name", "order"), [(name, n + 1) for name, entry in CASES.items() for n in range(entry.order)]
)
def test_gradient_along_a_random_direction(name, order, rng):
    entry, step = CASES[name], 1e-6
    arrays = [x.draw(rng, SIZES, "float64") for x in entry.inputs]
    inputs, y = built(entry, "float64", SIZES)
    wrt, results = varying(entry, inputs), [y]
    for _ in range(order):
        weights = [
            rng.standard_normal([d if isinstance(d, int) else 1 for d in r.shape]) for r in results
        ]
        cost = sum((ops.tanh(r * 0.1) * w).sum() for r, w in zip(results, weights, strict=True))
        results = dg.grad(cost, wrt)
    slopes, costs = runner(inputs, results)(REFERENCE, *arrays), runner(inputs, [cost])

    for x, slope in zip(wrt, slopes, strict=True):
        direction = rng.standard_normal(x.shape)

        def cost_at(distance, x=x, direction=direction):
            pairs = zip(inputs, arrays, strict=True)
            return costs(REFERENCE, *[a + distance * direction if t is x else a for t, a in pairs])[
                0
            ]

        numeric = (cost_at(step) - cost_at(-step)) / (2 * step)
        assert slope.shape == x.shape
        assert np.sum(slope * direction) == pytest.approx(numeric, rel=1e-5, abs=1e-8)


def with_gradients(entry, floats, sizes, order):
    inputs, y = built(entry, floats, sizes)
    outputs = latest = [y]
    for _ in range(min(order, entry.order)):
        # Lopsided, since a plain sum of squares is constant after a normalisation.
        cost = sum((r * ops.relu(r, 0.5)).sum() for r in latest)
        latest = dg.grad(cost, varying(entry, inputs))
        outputs = outputs + latest
    return runner(inputs, outputs)


def check_kernels(backend, entry, floats, order, rng, tolerance):
    run = with_gradients(entry, floats, {name: symbol(name, 8) for name in SIZES}, order)
    for sizes in AWKWARD_ON_A_GPU if backend.name == "cuda" else AWKWARD:
        arrays = [x.draw(rng, sizes, floats) for x in entry.inputs]
        for actual, expected in zip(run(backend, *arrays), run(REFERENCE, *arrays), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)


@every_case
def test_kernels_match_the_reference(name, compiled, rng):
    check_kernels(compiled, CASES[name], "float32", 1, rng, 5e-5)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("exact", 5e-5), ("tf32", 5e-3), ("float16", 5e-3), ("bfloat16", 4e-2)],
)
@every_case
def test_the_gpu_matches_the_reference_in_every_precision(name, precision, tolerance, rng):
    with dg.precision_scope(precision):
        check_kernels(backend_for(Device("gpu")), CASES[name], "float32", 1, rng, tolerance)


@settings(max_examples=int(os.environ.get("DRAGONLITE_TEST_EXAMPLES", 120)))
@given(
    st.sampled_from(MACHINES),
    st.sampled_from(list(CASES)),
    st.fixed_dictionaries(dict.fromkeys(SIZES, st.sampled_from([0, 1, 1, 3, 5]))),
    st.sets(st.sampled_from(list(SIZES))),
)
def test_sizes_of_0_and_1_whether_fixed_or_symbols(machine, name, sizes, free):
    entry, rng = CASES[name], np.random.default_rng(0)
    dims = {name: symbol(name, max(n, 1)) if name in free else n for name, n in sizes.items()}
    try:
        run = with_gradients(entry, "float32", dims, 1)
        arrays = [x.draw(rng, sizes, "float32") for x in entry.inputs]
        with np.errstate(all="ignore"):
            expected = run(REFERENCE, *arrays)
    except dg.Error:  # too small for this operator
        reject()
    for actual, wanted in zip(run(cpu_backend(machine), *arrays), expected, strict=True):
        assert_close(actual, wanted, 5e-5)


def as_numpy(value):
    if type(value) in (int, float):
        return np.array(value)[()]
    numbers = type(value) in (list, tuple) and value and all(type(x) is int for x in value)
    return np.array(value) if numbers else value


@every_case
def test_settings_may_be_numpy_numbers_and_arrays(name, rng, monkeypatch):
    def taking_numpy(operator):
        return lambda *given, **named: operator(
            *map(as_numpy, given), **{key: as_numpy(x) for key, x in named.items()}
        )

    for operator in ops.__all__:
        monkeypatch.setattr(ops, operator, taking_numpy(getattr(ops, operator)))
    entry = CASES[name]
    arrays = [x.draw(rng, SIZES, "float64") for x in entry.inputs]
    inputs, y = built(entry, "float64", SIZES)
    assert {type(dim) for dim in y.shape} <= {int, Size}
    check_value(entry, *runner(inputs, [y])(REFERENCE, *arrays), arrays)


@pytest.mark.parametrize(
    "name",
    [
        *("elu", "tanh", "%", "@", "@ stacks", "[] tensors", "softmax_cross_entropy", "ctc_loss"),
        *("conv2d rectangular", "max_pool overlapping", "roi_pool", "roi_align", "lrn"),
    ],
)
def test_second_derivatives_in_float64_match_the_reference(name, compiled, rng):
    check_kernels(compiled, CASES[name], "float64", 2, rng, 1e-11)

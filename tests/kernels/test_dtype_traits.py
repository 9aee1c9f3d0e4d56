"""A row in the table of dtypes, and a name in a printer, are all that a narrow type needs."""

import platform

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cpu.codegen.llvm import host
from dragonlite.backends.cpu.codegen.printer import LLVM_TYPES, LlvmType
from dragonlite.backends.cuda.printer import c_type
from dragonlite.core.dtypes import FLOAT32, TRAITS, Traits
from dragonlite.errors import DTypeError

HALF = np.dtype("float16")


@pytest.fixture
def half_in_the_table(monkeypatch):
    monkeypatch.setitem(TRAITS, HALF, Traits("float", HALF, FLOAT32, FLOAT32))


@pytest.fixture
def half(half_in_the_table, monkeypatch):
    if platform.machine() == "x86_64" and not host().has("f16c"):
        pytest.skip("this processor cannot convert float16")
    monkeypatch.setitem(LLVM_TYPES, HALF, LlvmType("half", "f16", 16))


def computed(function, array):
    x = dg.Tensor("x", (None,) * array.ndim, array.dtype)
    return dg.function([x], function(x))(array)


def test_a_dtype_that_is_not_in_the_table_is_refused():
    with pytest.raises(DTypeError, match="unsupported dtype float16"):
        dg.Tensor("x", (2,), HALF)


def test_a_printer_refuses_a_dtype_that_it_has_no_name_for(half_in_the_table):
    with pytest.raises(DTypeError, match="the CPU has no kernels for float16"):
        computed(ops.exp, np.ones(3, HALF))
    with pytest.raises(DTypeError, match="the GPU has no kernels for int16"):
        c_type(np.dtype("int16"))


def test_a_fused_chain_is_computed_wide_and_stored_narrow(half):
    """The squares are beyond float16's largest number."""
    x = np.linspace(300, 900, 37).astype(HALF)
    y = computed(lambda x: ops.sqrt(x * x + 0.5), x)
    assert y.dtype == HALF
    np.testing.assert_array_equal(y, x)


def test_a_cast_rounds_even_if_its_result_stays_in_registers(half):
    x = np.linspace(0.1, 0.9, 37, dtype=FLOAT32)
    y = computed(lambda x: x.astype(HALF).astype(FLOAT32) - x, x)
    np.testing.assert_array_equal(y, x.astype(HALF) - x)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_is_accumulated_wide(axis, half):
    """Each half sums to far more than float16 holds, so partial sums must be wide too."""
    column = np.repeat([100, -100, 3], [50_000, 50_000, 1]).astype(HALF)
    y = computed(lambda x: x.sum(axis), np.stack([column] * 3, 1 - axis))
    assert (y.dtype, y.tolist()) == (HALF, [3, 3, 3])


def test_gradients_flow_through_a_float_by_its_traits(half):
    x = np.arange(5).astype(HALF)
    assert computed(lambda x: dg.grad((x * x).sum(), x), x).tolist() == [0, 2, 4, 6, 8]

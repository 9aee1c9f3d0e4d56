"""A primitive defined outside the package needs its class, a kernel and an ONNX rule, no more."""

from __future__ import annotations

import typing
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest

import dragonlite as dg
from dragonlite.core import sizes
from dragonlite.core.archive import FUNCTION, read_archive, write_archive
from dragonlite.core.dtypes import FLOATS
from dragonlite.errors import DTypeError, FormatError, GraphError
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.requirements import require_at_least
from dragonlite.kernels.sources import source
from dragonlite.onnx import export
from dragonlite.onnx.writer import rule


@dataclass(frozen=True)
class MirroredSum(Op, saved_as="tests.mirrored_sum"):
    """x plus x reversed along `axis`. Its annotations are spelled as none in the package is."""

    axis: int
    least_length: typing.Optional[sizes.Dim] = None  # noqa: UP045

    def infer(self, x):
        self.require_axis(self.axis, x)
        require_at_least(x.shape[self.axis], self.least_length or 0, "shape {} is short", x.shape)
        return Spec(x.shape, self.require_dtype(FLOATS, x))

    def reference(self, x):
        return x + np.flip(x, self.axis)

    def grad(self, dy, y, x):
        return [self(dy)]

    def flops(self, y):
        return y.size


@source(MirroredSum)
def _kernel(k, op, index, x):
    opposite = x.shape[op.axis] - 1 - index[op.axis]
    return x[index] + x[sizes.replaced(tuple(index), op.axis, opposite)]


@rule(MirroredSum)
def _onnx_form(w, op, y, x):
    return w.add("Add", w[x], w.add("Slice", w[x], [-1], [-(2**63)], [op.axis], [-1]))


X = np.arange(3 * 21, dtype=np.float32).reshape(3, 21) ** 2


def mirrored_sum_function():
    x = dg.Tensor("x", (None, None))
    return dg.function([x], MirroredSum(1, least_length=2)(x) * 0.5)


def test_it_runs_and_has_a_gradient_on_every_back_end(backend):
    x = dg.Tensor("x", (None, None))
    y = MirroredSum(1)(x)
    value, gradient = dg.function([x], [y, dg.grad((y * x).sum(), x)])(X)
    np.testing.assert_array_equal(value, X + X[:, ::-1])
    np.testing.assert_array_equal(gradient, 2 * value)


def test_it_has_its_cost_and_its_shape_rule():
    assert MirroredSum(0)(dg.Tensor("x", (3, 4))).flops == 12
    with pytest.raises(DTypeError, match="MirroredSum cannot take dtypes int32"):
        MirroredSum(0)(dg.Tensor("counts", (3,), "int32"))


def test_it_is_saved_and_loaded(tmp_path):
    mirrored_sum_function().save(tmp_path / "f")
    np.testing.assert_array_equal(dg.load_function(tmp_path / "f")(X), (X + X[:, ::-1]) / 2)


def test_its_shape_rule_guards_against_a_damaged_file(tmp_path):
    mirrored_sum_function().save(tmp_path / "f")
    graph = read_archive(tmp_path / "f", FUNCTION).message
    next(x for x in graph.nodes if x.op == "tests.mirrored_sum").attributes["axis"].int_value = 2
    write_archive(tmp_path / "f", FUNCTION, graph, [])
    with pytest.raises(FormatError, match="MirroredSum needs axis 2"):
        dg.load_function(tmp_path / "f")


def test_it_is_exported(tmp_path):
    export(mirrored_sum_function(), tmp_path / "f.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "f.onnx").run(None, {"x": X})
    np.testing.assert_array_equal(y, (X + X[:, ::-1]) / 2)


def test_a_saved_name_is_neither_inherited_nor_taken_twice():
    class Variant(MirroredSum):
        pass

    assert Variant.saved_name is None
    with pytest.raises(GraphError, match="Conv is saved as 'conv' already"):

        class Impostor(Op, saved_as="conv"):
            pass

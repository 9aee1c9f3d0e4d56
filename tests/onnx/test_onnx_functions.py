"""Exported functions and models, in ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.core.sizes import symbol
from dragonlite.errors import Error
from dragonlite.onnx import ExportError
from tests.ops.cases import arithmetic, array, loss, others, special, vision
from tests.ops.cases.case import H, N, W, whole
from tests.support.graphs import leaf

CASES = arithmetic.CASES | array.CASES | vision.CASES | loss.CASES | others.CASES
CASES |= special.CASES
PYTHON = CASES.pop("python_operator")
# Where an integer power overflows, ours wraps around and ONNX Runtime's does not.
SMALL = whole((N, 19), -5, 6, "int32"), whole((N, 19), 0, 12, "int32")
CASES["** integers"] = CASES["** integers"]._replace(inputs=SMALL)


def run(session, *arrays):
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


@pytest.mark.parametrize("name", CASES)
def test_every_operator_with_a_free_batch_and_back(exported, rng, name, tmp_path):
    entry, sizes = CASES[name], {N: symbol("batch", 3), H: 7, W: 9}
    inputs = [leaf(*x.dims(sizes), dtype=x.dtype or "float32") for x in entry.inputs]
    call = dg.function(inputs, entry.build(*inputs))
    session = exported(call)
    arrays = [np.asarray(x.draw(rng, sizes | {N: 5}, "float32")) for x in entry.inputs]
    (actual,), expected = run(session, *arrays), call(*arrays)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    (returned,) = dg.onnx.backend.run_model(tmp_path / "model.onnx", arrays, "reference")
    assert_allclose(returned, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_python_code_is_refused_with_its_line(exported):
    inputs = [leaf(*x.dims({N: 3, H: 7, W: 9}), dtype="float32") for x in PYTHON.inputs]
    with pytest.raises(ExportError, match=r"others\.py:\d+: it runs Python code"):
        exported(dg.function(inputs, PYTHON.build(*inputs)))


def test_a_shape_comes_from_examples(exported, rng):
    x, array = dg.Tensor("x"), rng.standard_normal((4, 3), np.float32)
    call = dg.function([x], [ops.exp(x).sum(1), x])
    with pytest.raises(ExportError, match=r"the shape of .*x.* is not known"):
        exported(call)
    sums, same = run(exported(call, examples=[array[:2]]), array)
    assert_allclose(sums, np.exp(array).sum(1), rtol=1e-5)
    assert_allclose(same, array)


def test_a_model_is_exported_with_its_weights(exported, rng):
    model, array = nn.Sequential(nn.Dense(3, 4), nn.Dense(4, 2)), rng.random((5, 3), np.float32)
    x = dg.Tensor("x")
    expected = dg.function([x], model(x))(array)
    assert_allclose(run(exported(model, examples=[array[:2]]), array)[0], expected, atol=1e-6)
    assert_allclose(run(exported(model, examples=array[:2]), array)[0], expected, atol=1e-6)


def test_a_failure_leaves_an_older_file_as_it_was(exported, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"older")
    with pytest.raises(Error, match="a str cannot be exported"):
        exported("net.prototxt")
    with pytest.raises(ExportError, match="the inputs of Dense are not known"):
        exported(nn.Dense(3, 2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"older"]

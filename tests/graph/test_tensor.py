"""Declaring tensors: names, scopes, references, fillers and constants."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.errors import DeviceError, DTypeError, GraphError, ShapeError, UnknownNameError


def test_name_scopes_nest_and_names_are_unique(workspace):
    with dg.name_scope("a"), dg.name_scope("b/"):
        inner = dg.Tensor("w")
    names = [dg.Tensor("w").name for _ in range(3)]
    assert (inner.name, names) == ("a/b/w", ["w", "w_1", "w_2"])
    assert dg.Tensor.Ref("a/b/w") is inner
    assert not dg.Tensor().name
    assert workspace.names() == ["a/b/w", *names]


def test_workspaces_are_separate():
    dg.Tensor("w", (1,)).Constant(1)
    with dg.Workspace().as_default():
        dg.Tensor("w", (1,)).Constant(2)
        assert dg.Tensor.Ref("w").get_value() == 2
    assert dg.Tensor.Ref("w").get_value() == 1


def test_a_reference_may_come_before_its_tensor():
    early = dg.Tensor.Ref("w")
    cost = (early * early).sum()
    run = dg.function([], [cost, dg.grad(cost, early)])
    dg.Tensor("w", (2,)).Constant(3)
    assert [value.tolist() for value in run()] == [18, [6, 6]]
    assert early.get_value().tolist() == [3, 3]


def test_a_reference_to_nothing_suggests_a_name():
    dg.Tensor("weights")
    with pytest.raises(UnknownNameError, match=r"(?s)test_tensor\.py:\d+.*did you mean 'weights'"):
        dg.function([], dg.Tensor.Ref("weight") + 1)()


def test_values_are_copied_in_and_out():
    array = np.ones(2, np.float32)
    w = dg.Tensor("w").set_value(array)
    array[0] = w.get_value()[1] = 5
    assert w.get_value().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fill", "mean", "std", "reach"),
    [
        (lambda t: t.Constant(3), 3, 0, 0),
        (lambda t: t.Uniform(1, 3), 2, 3**-0.5, 1),
        (lambda t: t.Normal(1, 2), 1, 2, np.inf),
        (lambda t: t.Gaussian(-1, 0.5), -1, 0.5, np.inf),
        (lambda t: t.TruncatedNormal(0, 2), 0, 2 * 0.8796, 4),
        (lambda t: t.GlorotUniform(), 0, 0.1, 0.03**0.5),
        (lambda t: t.GlorotNormal(), 0, 0.02**0.5, np.inf),
        (lambda t: t.Fill("msra", mode="fan_out"), 0, 0.005**0.5, np.inf),
    ],
)
def test_fillers(fill, mean, std, reach):
    values = fill(dg.Tensor("w", (400, 100))).get_value()
    assert values.dtype == np.float32
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.02)
    assert np.abs(values - mean).max() <= reach * 1.0001


def test_fillers_follow_the_seed():
    def draw(seed):
        dg.set_random_seed(seed)
        return dg.Tensor(shape=(5,)).Normal().get_value().tolist()

    assert draw(1) == draw(1) != draw(2)


def test_constants():
    assert [dg.constant(1).name, dg.constant(1).name] == ["Const:0", "Const_1:0"]
    assert dg.constant([1.5]).dtype == np.float32
    assert dg.constant(np.ones(1)).dtype == np.float64
    assert dg.constant(7, shape=(1, 2), name="c").get_value().tolist() == [[7, 7]]
    assert dg.constant([1, 2], shape=(2, 1)).get_value().tolist() == [[1], [2]]
    assert dg.Tensor.Ref("c:0").shape == (1, 2)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: dg.Tensor("w").get_value(), GraphError, "'w' has no value"),
        (lambda: dg.Tensor("w").shape, GraphError, "not known until"),
        (lambda: dg.Tensor("w", (None,)).Normal(), ShapeError, "before its shape is known"),
        (lambda: dg.Tensor("w", (-1, 2)), ShapeError, "use None"),
        (lambda: dg.Tensor("w", (2.0,)), DTypeError, "whole numbers"),
        (lambda: dg.Tensor("w", (2,)).set_value([1]), ShapeError, r"\(2,\), not \(1,\)"),
        (lambda: dg.Tensor("w", dtype="int32").set_value(0.5), DTypeError, "int32 cannot"),
        (lambda: dg.Tensor("w", (2,)).Fill("xaver"), GraphError, "did you mean 'xavier'"),
        (lambda: dg.Tensor("w", (2,)).Fill("normal", sd=1), GraphError, "no option 'sd'"),
        (lambda: (dg.constant(1) + 1).set_value(2), GraphError, "is computed"),
        (lambda: dg.constant([[1], [1, 2]]), ShapeError, "not a rectangular"),
        (lambda: dg.constant([1, 2], shape=(2, 1), verify_shape=True), ShapeError, "does not fit"),
        (lambda: dg.device_scope("tpu"), DeviceError, "unknown device"),
        (lambda: dg.phase_scope("eval"), GraphError, "unknown phase"),
    ],
)
def test_mistakes(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "bool"])
def test_dlpack_shares_the_value_with_numpy(dtype):
    w = dg.Tensor("w", (2,), dtype).Constant(1)
    shared = np.from_dlpack(w)
    assert (shared.dtype, shared.tolist()) == (dtype, [1, 1])
    w.set_value([0, 1])
    assert shared.tolist() == [0, 1]


def test_dlpack_goes_both_ways_with_pytorch(backend):
    torch = pytest.importorskip("torch")
    w = dg.Tensor("w").set_value(torch.arange(6.0).reshape(2, 3).T)
    x = dg.Tensor("x").Placeholder()
    run = dg.function([x], w @ x)
    assert run(torch.ones(2)).tolist() == [3, 5, 7]
    shared = torch.from_dlpack(w)
    shared *= 2
    assert run(torch.ones(2)).tolist() == [6, 10, 14]
    assert dg.constant(torch.ones(1, dtype=torch.float64)).dtype == np.float64
    with pytest.raises(DTypeError, match="cannot be read through DLPack"):
        w.set_value(torch.ones(2, requires_grad=True))


def test_a_dlpack_object_on_a_gpu_is_refused():
    class OnTheGpu:
        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(DeviceError, match="copy it to the host"):
        dg.Tensor("w").set_value(OnTheGpu())


def test_numpy_does_not_take_a_tensor_for_a_sequence():
    with pytest.raises(DTypeError, match="is symbolic"):
        np.concatenate([dg.Tensor("w", (2, 3)), np.ones((1, 3))])


def test_a_copy_is_a_node_of_its_own(reference):
    x = dg.constant(3.0)
    twin = x.copy()
    assert dg.function([], dg.grad(x * twin, [twin, x]))() == [3, 6]


def test_an_array_operand_is_read_when_the_operator_is_written(reference):
    class Shift(dg.nn.Model):
        def build(self, x, by):
            return x + by

    values = np.array([1, 2], "float32")
    known, unknown = dg.Tensor("known", (2,)), dg.Tensor("unknown")
    total, _ = dg.scan(lambda state, x: (state + x, None), values, known[None])
    outputs = [known == values, unknown + values, Shift()(known, by=values), total]
    values[:] = 0
    with dg.phase_scope("TEST"):  # which builds the model's call and the loop again
        found = dg.function([known, unknown], outputs)([1, 2], [1, 2])
    assert [y.tolist() for y in found] == [[True, True], [2, 4], [2, 4], [2, 4]]


def test_transpose_takes_one_of_numpys_integers():
    assert dg.Tensor("x", (3,)).transpose(np.int64(0)).shape == (3,)

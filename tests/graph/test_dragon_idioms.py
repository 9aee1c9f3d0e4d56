"""Names, references and fillers, as scripts for Dragon use them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonlite as dg
from dragonlite import Tensor, caffe, nn, ops
from tests.support.nets import dense, feed, inputs, layer, make_net

pytestmark = pytest.mark.usefixtures("reference")


def test_a_ref_with_a_shape_declares_and_later_ones_must_agree():
    with dg.name_scope("ignored"):
        x = Tensor.Ref("a/b:0", shape=[None, 2], dtype="int32")
    assert Tensor.Ref("a/b:0", shape=[3, 2]) is x
    assert (x.name, x.dtype) == ("a/b:0", np.int32)
    with pytest.raises(dg.Error, match=r"not \(3, 5\)"):
        Tensor.Ref("a/b:0", shape=[3, 5])
    with pytest.raises(dg.Error, match="not float32"):
        Tensor.Ref("a/b:0", dtype="float32")


def test_a_ref_takes_values_of_any_shape_and_functions_follow():
    scratch = Tensor.Ref("scratch")
    total = dg.function([], scratch.sum())
    for shape in ((3,), (2, 4)):
        scratch.set_value(np.ones(shape, np.float32))
        assert total() == np.prod(shape)


@pytest.mark.parametrize("declared", [None, (None, 4, 5, 5)])
@pytest.mark.parametrize(
    ("build", "shape", "biases"),
    [
        (lambda *xs: ops.fully_connected(*xs, num_output=3), (3, 100), 3),
        (lambda *xs: ops.conv2d(*xs, num_output=6, kernel=3, group=2), (6, 2, 3, 3), 6),
        (lambda *xs: ops.conv_transpose(*xs, num_output=6, kernel=(1, 2)), (4, 6, 1, 2), 6),
        (lambda x, w, b: ops.group_norm(x, 2, w, b), (4,), 4),
    ],
)
def test_an_operator_sizes_its_weights_and_they_train(declared, build, shape, biases, rng):
    w, b = Tensor("w").Normal(0, 0.1), Tensor.Ref("b").Constant(1)
    decay = (w * w).sum()  # it comes before the operator that sizes w
    x = Tensor("x", declared)
    cost = decay + (build(x, w, b) ** 2).mean()
    sgd = dg.updaters.SGD(0.01)
    for pair in zip((w, b), dg.grad(cost, [w, b]), strict=True):
        sgd.append(pair)
    step, images = dg.function(x, cost, updater=sgd), rng.normal(size=(2, 4, 5, 5))
    assert step(images) > step(images) and step(images[:1]) > 0
    assert (w.get_value().shape, b.get_value().shape) == (shape, (biases,))


def test_a_model_lists_the_weights_that_are_still_waiting():
    class Lazy(nn.Model):
        def __init__(self):
            self.w = Tensor("w").GlorotUniform()

    assert list(Lazy().parameters()) == ["w"]


@pytest.mark.parametrize(
    ("build", "remedy"),
    [(lambda x, w: ops.fully_connected(x, w), "num_output="), (lambda x, w: x @ w, "shape=")],
)
def test_a_filler_that_nothing_sizes(build, remedy):
    x = Tensor("x")
    with pytest.raises(dg.Error, match=remedy):
        dg.function(x, build(x, Tensor("w").Constant(1)))(np.ones((2, 2)))


def test_num_output_must_fit_weights_that_have_a_shape():
    with pytest.raises(dg.Error, match="num_output is 5"):
        ops.fully_connected(Tensor(shape=(1, 2)), dg.shared(np.ones((3, 2), "f")), num_output=5)


def test_fill_takes_caffes_options():
    def filled(kind, **options):
        return Tensor(shape=(400, 10, 2, 2)).Fill(type=kind, **options).get_value()

    assert_allclose(np.ptp(filled("uniform", min=-3, max=1)), 4, atol=0.01)
    assert_allclose(filled("msra", variance_norm="FAN_OUT").var(), 2 / 1600, rtol=0.1)
    assert_allclose((filled("gaussian", std=1, sparse=40) != 0).mean(), 0.1, atol=0.01)
    assert_allclose(filled("positive_unitball").sum((1, 2, 3)), 1, rtol=1e-5)


def test_a_computed_tensor_gets_a_name_when_it_is_asked(workspace):
    y = Tensor("x") * 2
    assert workspace.names() == ["x"]
    assert Tensor.Ref(y.name) is y and (y + 1).name != y.name


def test_the_name_of_a_gradient_follows_the_last_call():
    w = dg.shared([1.0], "w")
    costs = [(w * factor).sum() for factor in (2, 3)]
    gradients = [dg.grad(cost, w) for cost in costs]
    calls = [dg.function([], cost) for cost in costs]
    for index in (0, 1, 0):
        calls[index]()
        assert Tensor.Ref("w_grad").get_value() == 2 + index
    assert [x.get_value() for x in gradients] == [2, 3]


def test_a_net_names_its_blobs_and_their_gradients(tmp_path):
    make_net(
        tmp_path, inputs(x=(2, 3)) + dense("x", "h", 2) + layer("TanH", "h", "y", "loss_weight: 1")
    )
    net = caffe.Net(tmp_path / "net.prototxt", "TRAIN")
    feed(net)
    with net.workspace.as_default():
        h = Tensor.Ref("h")
        cost = (h * 5).sum()
        dg.grad(cost, h)
        dg.function([], cost)()
        assert_array_equal(Tensor.Ref("h_grad").get_value(), np.full((2, 2), 5))
        net.forward()
        net.backward()
        assert_array_equal(Tensor.Ref("h").get_value(), net.blobs["h"].data)
        assert_allclose(Tensor.Ref("h_grad").get_value(), 1 - net.blobs["y"].data ** 2, 1e-5)

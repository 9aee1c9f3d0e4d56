"""The values of layers that finite differences and the conformance suite do not settle."""

import itertools

import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.caffe.engine import registry
from tests.support import formulas
from tests.support.graphs import assert_close, normal
from tests.support.nets import dense, feed, inputs, layer, make_net, make_solver, pool

SHAPE = (2, 4, 3, 3)


def single(kind, settings="", bottoms="x"):
    return layer(kind, bottoms, "y", settings)


def test_batch_norm_tests_with_the_statistics_it_gathered(tmp_path, backend):
    text = inputs(x=SHAPE) + single("BatchNorm", "batch_norm_param { eps: 0.5 }")
    train, test = make_net(tmp_path, text), make_net(tmp_path, text, caffe.TEST)
    feed(train)
    x = train.blobs["x"].data
    for _ in range(2):
        assert_close(train.forward()["y"], formulas.standardize(x, (0, 2, 3), 0.5))
    test.share_with(train)
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), ddof=1, keepdims=True)
    assert_close(test.forward(x=x)["y"], (x - mean) / np.sqrt(variance + 0.5))
    assert_close(test.params["y"][2].data, [1.999])


def test_accuracy(tmp_path, backend):
    settings = "accuracy_param { top_k: 2 ignore_label: 9 }"
    text = inputs(x=(4, 3), label=(4,)) + layer("Accuracy", "x label", "all each", settings)
    results = make_net(tmp_path, text).forward(x=[[3, 2, 1]] * 4, label=[1, 2, 9, 1])
    assert_close(results["all"], 2 / 3)
    assert results["each"].tolist() == [0, 1, 0]


def test_add_blob_names_parameters_in_the_workspace(tmp_path, monkeypatch, workspace):
    monkeypatch.setattr(registry, "_USERS", {})

    @registry.layer("Affine", bottoms=1, tops=1)
    def affine(ctx, x):
        return x * ctx.add_blob((2,), value=[2, 3]) + ctx.add_blob((1,), value=5, gradient=False)

    net = make_net(tmp_path, inputs(x=(1, 2)) + single("Affine", "loss_weight: 1"))
    assert net.forward(x=[[10, 20]])["y"].tolist() == [[25, 65]]
    net.backward()
    assert net.workspace.names()[:3] == ["y/param:0", "y/param:0_grad", "y/param:1"]
    assert "y/param:1_grad" not in net.workspace
    assert not workspace.names()
    assert net.workspace["y/param:0_grad"].get_value().tolist() == [10, 20]
    net.workspace["y/param:1"].set_value([0])
    assert net.forward()["y"].tolist() == [[20, 60]]


def test_stochastic_pooling_draws_in_proportion_and_tests_with_the_mean(tmp_path, backend):
    window = np.array([[1, 0], [3, 4]], "f4")
    x = np.tile(window, (10, 10, 5, 5))
    text = "force_backward: true\n" + inputs(x=x.shape)
    text += pool("x", "y", "pool: STOCHASTIC kernel_size: 2 stride: 2")
    net = make_net(tmp_path, text)
    first, second = (net.forward(x=x)["y"].copy() for _ in range(2))
    assert (first != second).any()
    shares = [np.mean(second == value) for value in (0, 1, 3, 4)]
    assert shares[0] == 0
    np.testing.assert_allclose(shares[1:], [1 / 8, 3 / 8, 4 / 8], atol=0.04)  # 4 deviations

    drawn = x == second.repeat(2, 2).repeat(2, 3)
    np.testing.assert_array_equal(net.backward(y=np.ones_like(second))["x"], drawn)
    assert not net.forward(x=0 * x)["y"].any()

    net = make_net(tmp_path, text, caffe.TEST)
    assert_close(net.forward(x=x)["y"], np.full(first.shape, 26 / 8))
    assert not net.forward(x=0 * x)["y"].any()


@pytest.mark.parametrize("kind", ["MAX", "AVE"])
@pytest.mark.parametrize("size", [(7,), (4, 5, 6)], ids=["1-d", "3-d"])
def test_pooling_in_any_number_of_axes(size, kind, tmp_path, backend, rng):
    x = normal(rng, 2, 3, *size)
    text = inputs(x=x.shape) + pool("x", "y", f"pool: {kind} kernel_size: 3 stride: 2")
    y = make_net(tmp_path, text).forward(x=x)["y"]
    assert y.shape == (2, 3, *(n // 2 for n in size))
    reduce = np.max if kind == "MAX" else np.mean
    for index in itertools.product(*map(range, y.shape[2:])):
        seen = x[(..., *(slice(2 * i, 2 * i + 3) for i in index))]
        assert_close(y[(..., *index)], reduce(seen.reshape(2, 3, -1), 2))


# In the cases below, Caffe gives a wrong result or aborts.


@pytest.mark.parametrize("kind", ["MAX", "AVE"])
def test_a_pooling_window_beyond_the_input_is_left_out(kind, tmp_path, backend, rng):
    x = normal(rng, 1, 2, 4, 4)
    text = inputs(x=x.shape) + pool("x", "y", f"pool: {kind} kernel_size: 1 stride: 2")
    y = make_net(tmp_path, text).forward(x=x)["y"]
    assert_close(y, x[:, :, ::2, ::2])


def test_accuracy_with_every_label_ignored_or_with_ties(tmp_path, backend):
    text = inputs(x=(2, 3), label=(2,))
    net = make_net(
        tmp_path, text + single("Accuracy", "accuracy_param { ignore_label: 9 }", "x label")
    )
    assert net.forward(x=[[3, 2, 1]] * 2, label=[9, 9])["y"] == 0
    assert net.forward(x=[[3, 3, 1], [3, 2, 1]], label=[0, 0])["y"] == 0.5


@pytest.mark.parametrize(
    ("text", "slope"),
    [
        (single("Power", "power_param { power: 3 }"), [0, 12]),
        (single("Power", "power_param { power: 1.5 }"), [0, 1.5 * 2**0.5]),
        (
            single("Eltwise", "eltwise_param { operation: PROD stable_prod_grad: false }", "x z"),
            [5, 0],
        ),
    ],
    ids=["cube", "root", "product"],
)
def test_gradients_at_zero_are_finite(text, slope, tmp_path, backend):
    net = make_net(tmp_path, "force_backward: true\n" + inputs(x=(2,), z=(2,)) + text)
    net.forward(x=[0, 2], z=[5, 0])
    net.blobs["y"].diff[...] = 1
    assert_close(net.backward()["x"], np.array(slope, float))


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ((1, 3), single("Scale", "loss_weight: 1")),
        ((2, 3), single("Scale", "loss_weight: 1 scale_param { axis: 0 num_axes: -1 }")),
        (
            (2, 3),
            layer("Parameter", "", "w", "parameter_param { shape { dim: [2, 3] } }")
            + single("Eltwise", "loss_weight: 1 eltwise_param { operation: PROD }", "x w"),
        ),
    ],
    ids=["Scale of one sample", "Scale of the whole shape", "Parameter"],
)
def test_iter_size_adds_up_the_gradients_of_a_gain(shape, text, tmp_path, backend):
    solver = make_solver(
        tmp_path, inputs(x=shape) + text, 'base_lr: 1 lr_policy: "fixed" iter_size: 3'
    )
    ((gain,),) = solver.net.params.values()
    before = gain.data.copy()
    solver.step(1)
    assert_close(before - gain.data, solver.net.blobs["x"].data.reshape(gain.shape))


def test_hinge_loss_gives_the_same_gradient_twice(tmp_path, backend):
    text = "force_backward: true\n" + inputs(x=(1, 3), label=(1,))
    net = make_net(tmp_path, text + single("HingeLoss", "", "x label"))
    net.forward(x=[[0.5, -2, 0]], label=[0])
    for _ in range(2):
        assert net.backward()["x"].tolist() == [[-1, 0, 1]]


def test_a_sum_in_place_keeps_its_first_operand(tmp_path, backend):
    text = inputs(x=(2,), z=(2,)) + layer("AbsVal", "x", "y") + layer("Eltwise", "y z", "y")
    assert make_net(tmp_path, text).forward(x=[1, 2], z=[10, 20])["y"].tolist() == [11, 22]


@pytest.mark.parametrize(
    "text", [single("Flatten"), single("Reshape", "reshape_param { shape { dim: [1, 2] } }")]
)
def test_a_layer_in_place_on_a_reshaped_top_leaves_the_bottom(text, tmp_path, backend):
    net = make_net(tmp_path, inputs(x=(1, 1, 2)) + text + layer("ReLU", "y", "y"))
    for start in (None, "y"):
        assert net.forward(start=start, x=[[[-1, 2]]])["y"].tolist() == [[0, 2]]
        assert net.blobs["x"].data.tolist() == [[[-1, 2]]]


@pytest.mark.parametrize(
    "text",
    [single("Threshold"), single("ArgMax"), single("Accuracy", "", "x label")],
    ids=["Threshold", "ArgMax", "Accuracy"],
)
def test_force_backward_passes_over_a_layer_with_no_gradient(text, tmp_path, backend):
    loss = dense("x", "cost", 1, outside="loss_weight: 1")
    net = make_net(tmp_path, "force_backward: true\n" + inputs(x=(2, 3), label=(2,)) + text + loss)
    feed(net)
    net.forward()
    net.blobs["y"].diff[...] = 1
    assert_close(net.backward()["x"], np.tile(net.params["cost"][0].data, (2, 1)))

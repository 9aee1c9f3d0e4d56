"""Every layer's gradient, by finite differences, and its kernels in both ways of running."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.layers import registry
from tests.support import formulas
from tests.support.graphs import assert_close, finite_differences
from tests.support.nets import conv, dense, feed, inputs, layer, make_net, make_solver, pool

SHAPE = (2, 4, 3, 3)
SCALE = 'scale_param { bias_term: true filler { type: "gaussian" } }'


def single(kind, settings="", bottoms="x"):
    return layer(kind, bottoms, "y", settings)


def eltwise(settings):
    return single("Eltwise", f"eltwise_param {{ {settings} }}", "x z")


def in_place(*kinds):
    settings = {"Scale": SCALE, "ReLU": "relu_param { negative_slope: -0.5 }"}
    steps = (layer(k, "y", "y", settings.get(k, ""), f"step{i}") for i, k in enumerate(kinds))
    return conv("x", "y", 4, 1) + "".join(steps)


#: From the inputs x, z and label to the top y.
CASES = {
    "Convolution": conv("x", "y", 2, 2, "pad: 1 stride: 2"),
    "Convolution grouped": conv("x", "y", 4, 2, "group: 2 dilation: 2 bias_term: false"),
    "Pooling max": pool("x", "y"),
    "Pooling average": pool("x", "y", "pool: AVE kernel_h: 3 kernel_w: 2 stride: 2 pad: 1"),
    "Pooling global": pool("x", "y", "pool: AVE global_pooling: true"),
    "InnerProduct": dense("x", "y", 2),
    "InnerProduct transposed": dense("x", "y", 2, "axis: 2 transpose: true"),
    "ReLU": single("ReLU", "relu_param { negative_slope: 0.1 }"),
    "ELU": single("ELU", "elu_param { alpha: 0.5 }"),
    "Sigmoid": single("Sigmoid"),
    "TanH": single("TanH"),
    "Softmax": single("Softmax"),
    "Dropout": single("Dropout"),
    "BatchNorm": single("BatchNorm"),
    "Scale": single("Scale", SCALE),
    "Scale by a bottom": single("Scale", "scale_param { axis: 0 }", "x z"),
    "Eltwise sum": eltwise("coeff: [2, -1]"),
    "Eltwise product": eltwise("operation: PROD"),
    "Eltwise max": eltwise("operation: MAX"),
    "Concat": single("Concat", "concat_param { axis: 2 }", "x z"),
    "Flatten": single("Flatten"),
    "Split": single("Eltwise", "eltwise_param { operation: PROD }", "x x z"),
    "SoftmaxWithLoss": single("SoftmaxWithLoss", "loss_param { ignore_label: 1 }", "x label"),
    "EuclideanLoss": single("EuclideanLoss", "", "x z"),
    "shared weights": dense("x", "h", 3, "axis: 3", 'param { name: "w" }')
    + dense("h", "y", 3, "axis: 3", 'param { name: "w" }'),
    "in place: TanH, Dropout": in_place("TanH", "Dropout"),
    "in place: Sigmoid, Sigmoid": in_place("Sigmoid", "Sigmoid"),
    "in place: ReLU, Scale": in_place("ReLU", "Scale"),
    "in place: Softmax, ELU": in_place("Softmax", "ELU"),
    "in place: BatchNorm, Scale, TanH": in_place("BatchNorm", "Scale", "TanH"),
    "in place: Convolution": in_place("TanH") + conv("y", "y", 4, 3, "pad: 1", "again"),
    "in place: Eltwise": in_place("TanH")
    + layer("Eltwise", "y z", "y", "eltwise_param { operation: PROD }"),
}

every_case = pytest.mark.parametrize("name", CASES)


def text_of(name):
    return "force_backward: true\n" + inputs(x=SHAPE, z=SHAPE, label=(2, 3, 3)) + CASES[name]


def differentiable(net):
    learned = [p.blob for p in net._assembly.parameters if p.differentiable]
    return [net.blobs["x"], net.blobs["z"], *learned]


def test_every_layer_with_a_gradient_has_a_case():
    in_graph = {name for name, entry in registry._TYPES.items() if entry.kind == "graph"}
    assert in_graph - {name.split()[0] for name in CASES} == {"Accuracy"}


@every_case
def test_gradient(name, tmp_path, reference, rng):
    net = make_net(tmp_path, text_of(name))
    feed(net)
    for blob in ("x", "z"):  # away from ties and kinks
        steps = rng.permutation(72) - 35.5 + 0.3 * (blob == "z")
        net.blobs[blob].data[...] = steps.reshape(SHAPE) / 20
    direction = rng.normal(size=net.blobs["y"].shape)

    def cost():
        dg.set_random_seed(1)
        return np.sum(net.forward()["y"] * direction)

    cost()
    net.blobs["y"].diff[...] = direction
    net.backward()
    for blob in differentiable(net):
        numeric = finite_differences(cost, blob.data, 2e-3)
        np.testing.assert_allclose(blob.diff, numeric, 5e-3, 5e-3, err_msg=blob.name)


@every_case
def test_a_compiled_step_matches_the_reference(name, tmp_path, compiled):
    text = text_of(name) + layer("TanH", "y", "cost", "loss_weight: 0.5")

    def step():
        solver = make_solver(tmp_path, text)
        solver.step(1)
        net = solver.net
        blobs = [*net.blobs.values(), *(blob for each in net.layers for blob in each.blobs)]
        return [(blob.name, blob.data.copy(), blob.diff.copy()) for blob in blobs]

    actual = step()
    with dg.device_scope("reference"):
        expected = step()
    for (label, data, diff), (_, right_data, right_diff) in zip(actual, expected, strict=True):
        assert_close(data, right_data, 1e-4, label)
        assert_close(diff, right_diff, 1e-4, label)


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
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))

    @registry.layer("Affine", bottoms=1, tops=1)
    def affine(ctx, x):
        return x * ctx.add_blob((2,), value=[2, 3]) + ctx.add_blob((1,), value=5, gradient=False)

    net = make_net(tmp_path, inputs(x=(1, 2)) + single("Affine", "loss_weight: 1"))
    assert net.forward(x=[[10, 20]])["y"].tolist() == [[25, 65]]
    net.backward()
    assert net.workspace.names() == ["y/param:0", "y/param:0_grad", "y/param:1"]
    assert not workspace.names()
    assert net.workspace["y/param:0_grad"].get_value().tolist() == [10, 20]
    net.workspace["y/param:1"].set_value([0])
    assert net.forward()["y"].tolist() == [[20, 60]]

"""One small convnet, as a Caffe net and as a scripted model, with the same state."""

from types import SimpleNamespace

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops, train
from tests.support.nets import conv, dense, inputs, layer, make_solver

CONVNET = (
    inputs(data=(4, 2, 4, 4), label=(4,))
    + conv("data", "conv1", 3, 3)
    + layer("BatchNorm", "conv1", "bn")
    + layer("Scale", "bn", "scale", "scale_param { bias_term: true }")
    + layer("TanH", "scale", "scale")
    + dense("scale", "fc", 3)
    + layer("SoftmaxWithLoss", "fc label", "loss")
)
SOLVER = 'base_lr: 0.1 momentum: 0.9 weight_decay: 0.01 lr_policy: "fixed"'


class Convnet(nn.Model):
    def __init__(self):
        self.conv1, self.bn = nn.Conv2d(2, 3, 3, name="conv1"), nn.BatchNorm(3)
        self.fc = nn.Dense(12, 3)

    def build(self, x):
        return self.fc(ops.tanh(self.bn(self.conv1(x))))


@pytest.fixture(autouse=True)
def _on_the_reference(monkeypatch):
    """Unless a test enters a device's scope."""
    monkeypatch.setenv("DRAGONLITE_DEVICE", "reference")


@pytest.fixture
def data(rng):
    x = rng.normal(size=(10, 2, 4, 4)).astype("float32")
    return x, x[:, 0, :3].sum(2).argmax(1)


@pytest.fixture(params=["caffe", "scripted"])
def case(request, tmp_path, data):
    """The model, its optimiser, a few of its variables, and a way to run an epoch."""
    if request.param == "caffe":
        opt = make_solver(tmp_path, CONVNET, SOLVER)
        net = opt.net
        names = ("conv1", 0), ("fc", 0), ("fc", 1), ("scale", 0), ("bn", 0)
        variables = [net.params[name][index].tensor for name, index in names]
    else:
        net, opt = Convnet(), dg.updaters.SGD(0.1, 0.9, weight_decay=0.01)
        variables = [net.conv1.weight, net.fc.weight, net.fc.bias, net.bn.weight, net.bn.mean]

    def epoch(trainable=True, size=4, **options):
        return train.run_data(net, opt, train.Batcher(*data, size), None, trainable, **options)

    return SimpleNamespace(
        kind=request.param,
        net=net,
        opt=opt,
        epoch=epoch,
        values=lambda: np.concatenate([x.get_value().ravel() for x in net.state().values()]),
        **dict(zip(["filters", "matrix", "bias", "gamma", "mean"], variables, strict=True)),
    )

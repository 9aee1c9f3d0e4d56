"""The library's small models."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.errors import ArgumentError, DTypeError
from tests.support.graphs import assert_close, normal
from tests.support.nets import conv, dense, inputs, layer, make_net


def test_they_take_caffes_weights_and_give_its_outputs(tmp_path, reference, rng):
    text = inputs(x=(3, 4, 7, 6)) + conv("x", "a", 6, [3, 2], "stride: 2 pad: 1 group: 2")
    text += layer("BatchNorm", "a", "b") + layer("ReLU", "b", "b") + dense("b", "y", 5)
    net, x = make_net(tmp_path, text), normal(rng, 3, 4, 7, 6)
    first, last = nn.Conv2d(4, 6, (3, 2), stride=2, pad=1, group=2), nn.Dense(96, 5)
    for model, blobs in zip((first, last), (net.params["a"], net.params["y"]), strict=True):
        model.weight.set_value(blobs[0].data)
        model.bias.set_value(blobs[1].data)
    norm = nn.BatchNorm(6, name="norm")
    model = nn.Sequential(first, norm, ops.relu, last)
    assert_close(dg.function([], model(x))(), net.forward(x=x)["y"])
    assert_close(norm.mean.get_value(), 0.1 * net.params["b"][0].data)
    assert model.state().keys() - model.parameters().keys() == {"norm/mean", "norm/variance"}


def test_dense_over_the_last_axis_with_no_bias(reference, rng):
    model, x = nn.Dense(3, 2, bias=False, axis=-1), normal(rng, 4, 5, 3)
    assert_close(dg.function([], model(x))(), np.dot(x, model.weight.get_value().T))
    assert list(model.state()) == ["Dense/weight"]


def test_mistakes():
    with pytest.raises(ArgumentError, match=r"test_layers\.py.*output_size is 0"):
        nn.Dense(3, 0)
    with pytest.raises(ArgumentError, match="2 groups"):
        nn.Conv2d(3, 4, 3, group=2)
    with pytest.raises(DTypeError, match="step 0 of a Sequential"):
        nn.Sequential([nn.Dense(1, 1)])

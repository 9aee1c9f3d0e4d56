"""Caffe's rules for which layers run, and which are losses and train. Dragon 0.3 broke each."""

import gc

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.errors import NetError
from tests.support.nets import dense, inputs, layer, make_net, make_solver, weights

pytestmark = pytest.mark.usefixtures("reference")

X = inputs(x=(1, 1))
PLAIN = 'base_lr: 1 lr_policy: "fixed"'


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("include { phase: TRAIN } include { phase: TEST }", True),
        ('include { phase: TRAIN } include { stage: "b" }', False),
        ("exclude { phase: TEST }", False),
        ('exclude { not_stage: "a" }', True),
        ('include { stage: "a" min_level: 2 }', True),
        ("include { max_level: 1 }", False),
    ],
)
def test_any_rule_includes_or_excludes(tmp_path, rules, kept):
    (tmp_path / "net.prototxt").write_text(X + layer("ReLU", "x", "y", rules))
    net = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, level=2, stages=["a"])
    assert ("y" in net.blobs) == kept


def test_outputs_are_sorted_and_tops_are_counted(tmp_path):
    net = make_net(tmp_path, X + "".join(layer("ReLU", "x", top) for top in "bca"))
    assert net.outputs == ["a", "b", "c"]
    with pytest.raises(NetError, match=r"layer 'y' \(ReLU\).*2 tops"):
        make_net(tmp_path, X + layer("ReLU", "x", "y z"))


def test_the_file_is_closed(tmp_path, recwarn):
    make_net(tmp_path, X)
    gc.collect()
    assert not [warning for warning in recwarn if "net.prototxt" in str(warning.message)]


def test_a_loss_is_what_has_a_weight_and_its_top_stays_unweighted(tmp_path):
    text = "force_backward: true\n" + inputs(x=(1, 1), t=(1, 1))
    text += layer("EuclideanLoss", "x t", "loss", "loss_weight: -2")
    text += layer("EuclideanLoss", "x t", "watched", "loss_weight: 0")
    net = make_net(tmp_path, text + layer("ReLU", "x", "plain", "loss_weight: 10"))
    outputs = net.forward(x=[[3]], t=[[1]])
    assert [outputs[name].item() for name in ("loss", "watched", "plain")] == [2, 2, 3]
    assert net.backward()["x"].item() == -2 * 2 + 10


def test_blobs_with_no_param_block_train_and_propagate_down_stops(tmp_path):
    last = "loss_weight: 1 param { lr_mult: 0 } propagate_down: false"
    solver = make_solver(tmp_path, X + dense("x", "h", 1) + dense("h", "y", 1, outside=last), PLAIN)
    before = weights(solver.net)
    solver.step(1)
    np.testing.assert_allclose(before - weights(solver.net), [0, 0, 0, 1], atol=1e-6)


def test_a_name_scope_changes_no_weights_file(tmp_path):
    text = X + dense("x", "y", 3)
    with dg.name_scope("a"):
        first = make_net(tmp_path, text)
        first.save(tmp_path / "y.caffemodel")
    with dg.name_scope("b"):
        second = make_net(tmp_path, text)
        second.copy_from(tmp_path / "y.caffemodel")
    np.testing.assert_array_equal(weights(second), weights(first))

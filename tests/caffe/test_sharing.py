"""Weights are shared where a prototxt or a call says so, and nowhere else."""

import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.caffe.formats.weights import read_caffemodel
from dragonlite.errors import NetError
from tests.support.graphs import assert_close
from tests.support.nets import SGD, dense, feed, inputs, make_net, make_solver, weights

SHARED = 'param { name: "w" share_mode: PERMISSIVE }'
DECODER = dense("h", "y", 3, outside=f"{SHARED} loss_weight: 1")
TIED = inputs(x=(4, 3)) + dense("x", "h", 2, outside=SHARED) + DECODER


def assert_computes_with(net, values):
    feed(net)
    h = net.blobs["x"].data @ values.reshape(2, 3).T + net.params["h"][1].data
    assert_close(net.forward()["y"], h @ values.reshape(3, 2).T + net.params["y"][1].data)


def test_each_layer_shows_the_shared_weights_in_its_own_shape(tmp_path, backend):
    net = make_net(tmp_path, TIED)
    assert [net.params[name][0].shape for name in "hy"] == [(2, 3), (3, 2)]
    net.params["y"][0].data[...] = values = np.arange(6.0).reshape(3, 2)
    assert_computes_with(net, values)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_permissively_shared_weights_survive_saving(save, tmp_path, backend):
    net, loaded = make_net(tmp_path, TIED), make_net(tmp_path, TIED)
    getattr(net, save)(tmp_path / "weights")
    loaded.copy_from(tmp_path / "weights")
    np.testing.assert_array_equal(weights(loaded), weights(net))
    loaded.params["h"][0].data[...] *= 2
    assert_computes_with(loaded, 2 * net.params["h"][0].data)


def test_a_caffemodel_serves_a_net_with_only_the_second_user(tmp_path):
    net, decoder = make_net(tmp_path, TIED), make_net(tmp_path, inputs(h=(4, 2)) + DECODER)
    net.save(tmp_path / "weights")
    stored = {
        x.name: x.blobs[0].data.shape for x in read_caffemodel(tmp_path / "weights") if x.blobs
    }
    assert stored == {"h": (2, 3), "y": (3, 2)}
    decoder.copy_from(tmp_path / "weights")
    np.testing.assert_array_equal(decoder.params["y"][0].data, net.params["y"][0].data)
    with pytest.raises(NetError, match=r"(?s)layer 'y'.*PERMISSIVE.*copy_from"):
        decoder.share_with(net)


def test_share_with_follows_training(tmp_path, backend):
    solver, follower = make_solver(tmp_path, TIED), make_net(tmp_path, TIED, caffe.TEST)
    follower.forward()
    follower.share_with(solver.net)
    for _ in range(2):
        before = weights(follower)
        solver.step(1)
        assert (weights(follower) != before).all()
        assert_computes_with(follower, solver.net.params["h"][0].data)


def test_a_refused_share_with_changes_nothing(tmp_path):
    start = inputs(x=(4, 3)) + dense("x", "h", 2)
    net, other = (make_net(tmp_path, start + dense("h", "y", width)) for width in (3, 5))
    before = weights(net)
    with pytest.raises(NetError, match=r"layer 'y'.*\(3, 2\).*\(5, 2\)"):
        net.share_with(other)
    np.testing.assert_array_equal(weights(net), before)


def test_nets_with_the_same_names_share_nothing(tmp_path, backend):
    text = 'name: "same"\n' + TIED
    trained, idle = (make_solver(tmp_path, text, SGD) for _ in range(2))
    copied = make_net(tmp_path, text)
    trained.net.save(tmp_path / "weights")
    copied.copy_from(tmp_path / "weights")
    before, output = weights(idle.net), idle.net.forward()["y"].copy()

    trained.step(2)
    assert (weights(trained.net) != before).all()
    for net in (idle.net, copied):
        np.testing.assert_array_equal(weights(net), before)
        assert not net.params["h"][0].diff.any()
    np.testing.assert_array_equal(idle.net.blobs["y"].data, output)
    idle.step(2)  # with a history of its own, it takes the same path
    np.testing.assert_array_equal(weights(idle.net), weights(trained.net))


@pytest.mark.parametrize(
    ("block", "width", "remedy"),
    [
        ('name: "w"', 3, "PERMISSIVE"),
        ('name: "w" share_mode: PERMISSIVE', 4, "name of its own"),
        ('name: "w" share_mode: PERMISSIVE lr_mult: 3', 3, "make it 2"),
    ],
)
def test_a_bad_share_gives_line_layer_and_remedy(block, width, remedy, tmp_path):
    text = inputs(x=(4, 3)) + dense("x", "h", 2, outside='param { name: "w" lr_mult: 2 }')
    with pytest.raises(NetError, match=rf"(?s)net\.prototxt:3: layer 'y'.*{remedy}"):
        make_net(tmp_path, text + dense("h", "y", width, outside=f"param {{ {block} }}"))

"""Each assignment to one of pycaffe's attributes takes effect, or says that it cannot."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonlite as dg
from dragonlite import caffe
from tests.support.nets import SGD, dense, feed, inputs, layer, make_net, make_solver, weights

pytestmark = pytest.mark.usefixtures("reference")

TEXT = (
    inputs(x=(2, 3)) + layer("BatchNorm", "x", "n") + dense("n", "y", 2, outside="loss_weight: 1")
)


@pytest.mark.parametrize(
    "statement",
    [
        "net.params['y'][0], net.params['y'][1] = donor.params['y']",
        "net.params['y'] = donor.params['y']",
        "net.layer_dict['y'].blobs = list(donor.params['y'])",
        "for a, b in zip(net.params['y'], donor.params['y']): a.data = b.data",
        "for a, b in zip(net.params['y'], donor.params['y']): a.data += b.data - a.data",
    ],
)
def test_parameters_that_are_assigned_are_used_and_saved(tmp_path, statement):
    net, donor = make_net(tmp_path, TEXT), make_net(tmp_path, TEXT)
    feed(net), feed(donor)
    net.forward()
    exec(statement, {"net": net, "donor": donor})
    assert_allclose(net.forward()["y"], donor.forward()["y"], 1e-5)
    net.save(tmp_path / "w")
    loaded = caffe.Net(tmp_path / "net.prototxt", tmp_path / "w", caffe.TRAIN)
    assert_allclose(loaded.params["y"][0].data, donor.params["y"][0].data, 1e-5)


@pytest.mark.parametrize(
    "statement",
    [
        "net.params['y'][0] = np.ones((2, 3))",
        "net.params['y'][0] = net.params['y'][1]",
        "net.params['y'].add_blob(1)",
        "del net.params['y'][1]",
        "net.params = {}",
        "net.blobs['x'] = np.ones((2, 3))",
        "net.blobs['x'].data = np.ones(3)",
        "net.blob_loss_weights['y'] = 2",
        "net.layer_dict['y'] = net.layers[0]",
        "net.top_names['y'] = ['z']",
        "solver.net = make_net(folder, TEXT)",
        "solver.param.type = 'Adam'; solver.step(1)",
    ],
)
def test_what_cannot_take_effect_raises(tmp_path, statement):
    solver = make_solver(tmp_path, TEXT)
    with pytest.raises(dg.Error, match="fix: "):
        exec(statement, globals() | {"net": solver.net, "solver": solver, "folder": tmp_path})


def test_a_solver_follows_its_param(tmp_path):
    changed = make_solver(tmp_path, TEXT)
    with pytest.warns(UserWarning, match=r"solver\.param\.momentum"):
        changed.momentum = 0.5
    changed.param.momentum, changed.param.weight_decay = 0.5, 0.2
    stated = make_solver(tmp_path, TEXT, SGD.replace("0.9", "0.5").replace("0.01", "0.2"))
    changed.step(3), stated.step(3)
    assert_array_equal(weights(changed.net), weights(stated.net))


def test_weights_with_no_phase_run_as_test(tmp_path):
    make_net(tmp_path, TEXT).save(tmp_path / "w")
    files = tmp_path / "net.prototxt", tmp_path / "w"
    with pytest.warns(UserWarning, match="phase"):
        assert caffe.Net(*files).layers[1].phase == caffe.TEST
    for phase in (caffe.TRAIN, "train"):
        assert caffe.Net(*files, phase).layers[1].phase == caffe.TRAIN


def test_a_test_net_always_has_the_trained_weights(tmp_path):
    settings = f'{SGD} test_iter: 1 test_interval: 99 snapshot_prefix: "{tmp_path.as_posix()}/run"'
    first, second = (make_solver(tmp_path, TEXT, settings) for _ in range(2))
    first.step(1)
    first.snapshot()
    second.restore(tmp_path / "run_iter_1.solverstate")
    assert_array_equal(weights(second.test_nets[0]), weights(first.net))


def test_an_error_in_a_long_run_first_saves_the_last_whole_step(tmp_path):
    settings = f'{SGD} max_iter: 9 snapshot: 2 snapshot_prefix: "{tmp_path.as_posix()}/run"'
    solver = make_solver(tmp_path, TEXT, settings)
    solver.keep(last=1)
    solver.add_callback(lambda: 1 / (solver.iter - 5))
    with pytest.raises(ZeroDivisionError):
        solver.solve()
    assert sorted(x.stem for x in tmp_path.glob("*.solverstate")) == ["run_iter_4", "run_iter_5"]
    resumed = make_solver(tmp_path, TEXT, settings)
    resumed.resume()
    assert_array_equal(weights(resumed.net), weights(solver.net))


def test_a_gradient_that_is_not_finite_names_its_layer(tmp_path):
    solver = make_solver(tmp_path, TEXT)
    before = weights(solver.net)
    solver.add_callback(lambda: None, lambda: solver.net.params["y"][1].diff.fill(np.inf))
    with pytest.raises(FloatingPointError, match=r"layer 'y'.*gradient"):
        solver.step(1)
    assert solver.iter == 0
    assert_array_equal(weights(solver.net), before)

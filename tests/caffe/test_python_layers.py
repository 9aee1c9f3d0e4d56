"""Layers written in Python, and everything that published ones do."""

import multiprocessing
import os
import sys

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from tests.support.graphs import assert_close
from tests.support.nets import dense, inputs, layer, make_net, make_solver, weights


@pytest.fixture(autouse=True)
def _importable(monkeypatch, python_layers):
    """This file is the module `my_layers`."""
    monkeypatch.setitem(sys.modules, "my_layers", sys.modules[__name__])


def python(name, bottoms="x", tops="y", text="", more="", module="my_layers"):
    settings = f'python_param {{ module: "{module}" layer: "{name}" param_str: "{text}" }}'
    return layer("Python", bottoms, tops, f"{settings} {more}")


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.calls = ["setup"]
        self.blobs.add_blob()
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.calls.append("forward")
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.blobs[0].data * self.x

    def backward(self, top, propagate_down, bottom):
        self.calls.append(list(propagate_down))
        self.blobs[0].diff[...] += np.sum(top[0].diff * self.x)
        if propagate_down[0]:
            bottom[0].diff[...] = self.blobs[0].data * top[0].diff


def test_the_net_holds_the_object_and_reshapes_before_every_forward(tmp_path, backend):
    net = make_net(tmp_path, inputs(x=(1, 2)) + python("Gain", text="3"), caffe.TEST)
    gain = net.layers[1]
    assert type(gain) is Gain
    assert (gain.param_str, gain.param_str_) == ("3", "3")
    assert (gain.phase, gain.type) == (caffe.TEST, "Python")
    assert net.params["y"][0] is gain.blobs[0]
    assert net.forward(x=[[1, 2]])["y"].tolist() == [[3, 6]]
    net.blobs["x"].reshape(2, 1)
    assert net.forward(x=[[4], [5]])["y"].tolist() == [[12], [15]]
    assert gain.calls == ["setup", "reshape", *["reshape", "forward"] * 2]


@pytest.mark.parametrize("top", ["g", "h"], ids=["apart", "in place"])
def test_it_trains_as_the_built_in_layer_does(top, tmp_path, backend):
    def trained(middle):
        text = inputs(x=(4, 3), label=(4,)) + dense("x", "h", 3) + layer("TanH", "h", "h") + middle
        solver = make_solver(tmp_path, text + layer("SoftmaxWithLoss", f"{top} label", "loss"))
        solver.step(3)
        return weights(solver.net)

    learned = trained(python("Gain", "h", top, "2"))
    assert learned[-1] != 2
    built_in = layer("Scale", "h", top, "scale_param { num_axes: 0 filler { value: 2 } }")
    assert_close(learned, trained(built_in))


def test_its_blobs_are_shared_saved_and_loaded(tmp_path, backend):
    shared = 'param { name: "gain" }'
    text = inputs(x=(1,)) + python("Gain", "x", "h", "2", shared)
    text += python("Gain", "h", "y", "7", f"{shared} loss_weight: 1")
    net, loaded, follower = (make_net(tmp_path, text) for _ in range(3))
    net.params["y"][0].data[...] = 3
    net.save(tmp_path / "w.caffemodel")
    loaded.copy_from(tmp_path / "w.caffemodel")
    follower.share_with(net)
    for each in (net, loaded, follower):
        assert each.forward(x=[5])["y"] == 45
    net.backward()
    assert net.params["h"][0].diff == 30
    assert [net.layers[i].calls[-1] for i in (1, 2)] == [[False], [True]]


class Positives(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, 1)

    def forward(self, bottom, top):
        x = bottom[0].data
        top[0].reshape(np.count_nonzero(x > 0), 1)
        top[0].data[:, 0] = x[x > 0]


def test_tops_may_be_shaped_in_forward(tmp_path, backend):
    net = make_net(tmp_path, inputs(x=(3,)) + python("Positives") + dense("y", "z", 1))
    weight, bias = weights(net)
    for x in np.array([[1, -1, 2], [1, 2, 3], [-1, -1, -1], [-1, 4, -1]], "f4"):
        assert_close(net.forward(x=x)["z"], weight * x[x > 0, None] + bias)


class Erase(caffe.Layer):
    def forward(self, bottom, top):
        bottom[0].data[0] = 0


def test_an_edit_to_a_bottom_reaches_later_layers(tmp_path, backend):
    text = inputs(x=(2,)) + layer("AbsVal", "x", "h")
    text += layer("Python", "h", "", 'python_param { module: "my_layers" layer: "Erase" }', "erase")
    net = make_net(tmp_path, text + layer("Exp", "h", "y"))
    for _ in range(3):
        assert_close(net.forward(x=[-1, -2])["y"], np.exp([0, 2]))
    assert net.blobs["h"].data.tolist() == [0, 2]


class Counter(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] += 1


def test_a_late_look_does_not_run_it_again(tmp_path, backend):
    text = python("Counter", "", "x") + layer("AbsVal", "x", "h") + layer("TanH", "h", "y")
    net = make_net(tmp_path, text)
    for number in (1, 2, 3):
        net.forward()
        assert net.blobs["h"].data == net.blobs["x"].data == number


class Forking(caffe.Layer):
    """Its worker runs a net that the parent has run before, as proposal generators do."""

    helper = None

    def setup(self, bottom, top):
        context = multiprocessing.get_context("fork")
        self.queue = context.Queue()
        self.worker = context.Process(target=self.work, daemon=True)
        self.worker.start()
        top[0].reshape(1)

    def work(self):
        for number in range(3):
            self.queue.put(self.helper.forward(x=np.full((512, 512), number))["y"].mean())

    def forward(self, bottom, top):
        top[0].data[...] = self.queue.get(timeout=60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_may_fork_workers(tmp_path, monkeypatch):
    helper = make_net(tmp_path, inputs(x=(512, 512)) + layer("Exp", "x", "y"))
    helper.forward()  # large enough to start the threads, which a child does not inherit
    monkeypatch.setattr(Forking, "helper", helper)
    net = make_net(tmp_path, python("Forking", "", "x") + layer("Log", "x", "y"))
    assert_close([net.forward()["y"].item() for _ in range(3)], [0.0, 1, 2])
    net.layers[0].worker.join(60)
    assert net.layers[0].worker.exitcode == 0


def test_its_own_import_of_caffe_is_ours(tmp_path, monkeypatch):
    (tmp_path / "caffe.py").write_text("raise ImportError('the wrong caffe')")
    (tmp_path / "published.py").write_text(
        "import caffe\nfrom caffe.proto import caffe_pb2\nclass Idle(caffe.Layer): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    net = make_net(tmp_path, python("Idle", "", "x", module="published"))
    assert sys.modules.pop("published").caffe is caffe
    assert isinstance(net.layers[0], caffe.Layer)


class Failing(Gain):
    def forward(self, bottom, top):
        if bottom[0].data[0] < 0:
            raise ZeroDivisionError("mine")
        super().forward(bottom, top)


def test_its_exception_keeps_its_type_and_gains_the_line(tmp_path):
    net = make_net(tmp_path, inputs(x=(1,)) + python("Failing", text="2"))
    with pytest.raises(ZeroDivisionError, match=r"mine\nin forward.*net\.prototxt:2: layer 'y'"):
        net.forward(x=[-1])
    assert net.forward(x=[1])["y"] == 2


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (python("Gain", module="no_such.module"), "no_such to PYTHONPATH"),
        (python("Gian"), "did you mean 'Gain'"),
        (python("weights"), "derive the class from caffe.Layer"),
        (python(""), "set module and layer"),
    ],
    ids=["module", "class", "function", "nothing"],
)
def test_a_bad_name_gives_line_layer_and_remedy(text, remedy, tmp_path):
    with pytest.raises(dg.Error, match=rf"(?s)net\.prototxt:2: layer 'y'.*{remedy}"):
        make_net(tmp_path, inputs(x=(1,)) + text)


def test_python_layers_can_be_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_PYTHON_LAYERS", "0")
    (tmp_path / "untrusted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(dg.Error, match="DRAGONLITE_PYTHON_LAYERS is 0"):
        make_net(tmp_path, python("Any", "", "x", module="untrusted"))

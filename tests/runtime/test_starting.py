"""The cache of whole nets: a hit needs no graph, gives the same bits, and is never stale."""

import gc
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.base import cache
from dragonlite.errors import BadIndexError, ShapeError
from dragonlite.graph.op import Composite, Spec
from dragonlite.runtime.prepared import PreparedWeights
from dragonlite.runtime.signature import typical_shape
from tests.support.deploy import CLASSIFIER, FEATURES, outputs, saved
from tests.support.nets import LENET, conv, feed, inputs, layer, make_net, make_solver, weights

SCORE = """
import sys, numpy as np, dragonlite.caffe as caffe
net = caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST)
print(net.forward(data=np.ones((1, 3, 8, 8)))["prob"].tobytes().hex(), net.blobs["conv"].data.sum())
heavy = "llvmlite google.protobuf dragonlite.compiler dragonlite.graph.tensor"
print([name for name in heavy.split() if name in sys.modules])
"""
IMAGE = np.linspace(-1, 1, 192, dtype=np.float32).reshape(1, 3, 8, 8)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows by one for each graph that the CPU compiles."""
    tasks, real = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *x: tasks.append(None) or real(*x))
    return tasks


def scoring(folder):
    environment = os.environ | {"DRAGONLITE_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-c", SCORE]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def lines_of(process):
    return process.communicate(timeout=120)[0].splitlines()


def test_a_second_process_imports_no_compiler_and_any_damage_costs_only_time(tmp_path):
    saved(tmp_path, CLASSIFIER)
    first, rival = map(lines_of, [scoring(tmp_path), scoring(tmp_path)])
    assert first[0] == rival[0]
    assert lines_of(scoring(tmp_path)) == [first[0], "[]"]
    for number, path in enumerate(sorted((tmp_path / "cache").rglob("*.entry"))):
        if number % 2:
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert lines_of(scoring(tmp_path))[0] == first[0]


def test_whichever_entry_is_missing_the_others_fit_the_new_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_CACHE_DIR", str(tmp_path / "cache"))
    text = LENET.replace(
        'layer { name: "ip1"',
        layer("BatchNorm", "pool2", "pool2")
        + layer("Dropout", "pool2", "pool2")
        + 'layer { name: "ip1"',
    )

    def trained():
        cache.forget()
        solver = make_solver(tmp_path, text)
        solver.step(2)
        return [*weights(solver.net), *solver.net.blobs["pool1"].diff.ravel()]

    expected = trained()
    pickles = [
        x for x in (tmp_path / "cache").rglob("*.entry") if b"\x7fELF" not in x.read_bytes()[:70]
    ]
    assert len(pickles) > 6
    for path in pickles:
        path.unlink()
        assert trained() == expected


def test_another_net_from_the_same_file_compiles_nothing(tmp_path, compiles):
    net, *files = saved(tmp_path, FEATURES)
    expected = outputs(net, data=np.ones((1, 3, 100, 150)))["pool"]
    compiles.clear()
    cache.forget()
    again = caffe.Net(*files, caffe.TEST)
    assert_array_equal(outputs(again, data=np.ones((1, 3, 100, 150)))["pool"], expected)
    outputs(net.replica(), data=np.ones((1, 3, 110, 140)))
    assert not compiles


def test_sizes_of_photos_share_a_typical_shape():
    assert typical_shape((1, 3, 227, 227), (10, 3, 227, 227)) == (1, 3, 227, 227)
    assert typical_shape((50, 3, 375, 640), (10, 3, 227, 227)) == (64, 3, 384, 640)


@pytest.mark.parametrize("outputs_", [4, 3000], ids=["read", "mapped"])
def test_prepared_weights_are_kept_and_never_stale(tmp_path, monkeypatch, outputs_):
    text = inputs(data=(1, 3, 8, 8)) + conv("data", "y", outputs_, 7)
    runs, real = [], PreparedWeights._run
    monkeypatch.setattr(PreparedWeights, "_run", lambda *x: runs.append(None) or real(*x))
    for _ in range(2):  # the file gets other weights of the same size
        original, *files = saved(tmp_path, text)
        expected = outputs(original, data=IMAGE)["y"]
        for prepares in (True, False):
            runs.clear()
            net = caffe.Net(*files, caffe.TEST)
            assert_array_equal(outputs(net, data=IMAGE)["y"], expected)
            assert bool(runs) == prepares
        for blob in net.params["y"]:
            blob.data[...] *= 2
        assert_array_equal(outputs(net, data=IMAGE)["y"], 2 * expected)
        assert_array_equal(outputs(caffe.Net(*files, caffe.TEST), data=IMAGE)["y"], expected)


def test_a_prototxt_that_changes_and_keeps_its_size_and_time(tmp_path):
    for scale in (2, 3):
        net = make_net(
            tmp_path, inputs(x=(2,)) + layer("Power", "x", "y", f"power_param {{ scale: {scale} }}")
        )
        os.utime(tmp_path / "net.prototxt", (0, 0))
        assert net.forward(x=np.ones(2))["y"].tolist() == [scale] * 2


def test_errors_and_warnings_come_from_a_hit_too(tmp_path):
    for _ in range(2):
        net = make_net(tmp_path, LENET)
        net.blobs["label"].data[...] = 7
        with pytest.raises(BadIndexError, match=r"prototxt:\d+: layer 'loss'.*7 is out of range"):
            net.forward()
        net.blobs["data"].reshape(4, 1, 20, 20)
        with pytest.raises(ShapeError, match=r"prototxt:\d+: layer 'ip1'"):
            net.forward()
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 inputs have 2 input_shape"):
            make_net(tmp_path, 'input: "x" input_shape { dim: 1 } input_shape { dim: 2 }')


def test_loading_some_weights_leaves_the_seeded_draws_of_the_others(tmp_path):
    saved(tmp_path, FEATURES)
    found = []
    for given in (None, None, tmp_path / "net.caffemodel"):
        caffe.set_random_seed(3)
        (tmp_path / "longer.prototxt").write_text(CLASSIFIER)
        with pytest.warns(UserWarning, match="no weights for") if given else np.errstate():
            net = caffe.Net(tmp_path / "longer.prototxt", caffe.TEST, weights=given)
        found.append(
            [*net.params["ip"][0].data.ravel(), *dg.Tensor(shape=(2,)).Normal().get_value()]
        )
    assert found[0] == found[1] == found[2]


def test_a_dropped_blob_can_be_read_after_its_net_is_gone(tmp_path):
    found = []
    for _ in range(2):
        caffe.set_random_seed(0)
        net = make_net(tmp_path, LENET)
        feed(net)
        net.forward()
        tensor = net.blobs["conv1"].tensor
        del net
        gc.collect()
        found.append(tensor.get_value())
    assert found[0].any()
    assert_array_equal(*found)


def test_a_function_is_found_by_its_graph_and_every_number_in_it(compiles):
    def function(scale, dtype="float32"):
        x = dg.Tensor(shape=(None, 3), dtype=dtype)
        return dg.function(x, dg.ops.tanh(x * scale).sum(1))

    x = np.ones((2, 3))
    for settings, new in [((0.123,), 1), ((0.123,), 0), ((0.124,), 1), ((0.123, "float64"), 1)]:
        compiles.clear()
        assert_allclose(function(*settings)(x), [3 * np.tanh(settings[0])] * 2, 1e-6)
        assert len(compiles) == new


def test_an_operator_of_the_users_is_never_taken_from_the_cache():
    for scale in (2, 3):

        @dataclass(frozen=True)
        class Scaled(Composite):
            def infer(self, x):
                return Spec(x.shape, x.dtype)

            def expand(self, x, scale=scale):
                return x * scale

        x = dg.Tensor(shape=(1,))
        assert dg.function(x, Scaled()(x))([1]).tolist() == [scale]

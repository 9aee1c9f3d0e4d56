"""What is too large is refused at once, and everything works afterwards."""

import gc
import re
import threading

import h5py
import numpy as np
import pytest
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.base import limits
from dragonlite.caffe.formats.prototxt import MAX_PROTOTXT_BYTES
from dragonlite.errors import FormatError, LimitError, ShapeError
from tests.support import runs
from tests.support.nets import (
    LENET,
    conv,
    dense,
    feed,
    inputs,
    layer,
    make_net,
    make_solver,
    pool,
    weights,
)


@pytest.fixture(autouse=True)
def _small_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRAGONLITE_MEMORY_LIMIT", "32M")
    monkeypatch.setattr(limits, "_held", {})  # what earlier tests left alive


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/job/task", "job/task/memory.max": "max", "job/memory.max": "5000"},
        {"cgroup": "0::/", "memory.max": "5000"},
        {"cgroup": "2:cpu:/\n1:memory:/job", "memory/job/memory.limit_in_bytes": "5000"},
        {"cgroup": "1:memory:/as/the/host/names/it", "memory/memory.limit_in_bytes": "5000"},
    ],
)
def test_a_container_limit_is_found(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert min(limits.system_ceilings(tmp_path)) == (5000, "this container")


def test_with_no_setting_the_system_decides(tmp_path, monkeypatch):
    monkeypatch.delenv("DRAGONLITE_MEMORY_LIMIT")
    if limits.memory_ceiling().nbytes >= 2**42:
        pytest.skip("the largest blob fits this machine")
    with pytest.raises(LimitError, match=r"4\.0 TiB, and (this machine|this container|ulimit)"):
        make_net(tmp_path, inputs(x=(2**20, 2**20)))


@pytest.mark.parametrize(
    "text",
    [
        inputs(y=(1000, 1000, 1000)),
        inputs(x=(1, 1000)) + dense("x", "y", 10**6),
        inputs(x=(1, 1, 4, 4)) + conv("x", "y", 1, 1, "pad: 10000"),
        layer("DummyData", "", "y", "dummy_data_param { shape { dim: 1000000000 } }"),
        *(
            layer(
                kind, "", "data label", runs.SOURCES[kind].replace("h_size: 4", "h_size: 9000000")
            )
            for kind in ("Data", "ImageData", "HDF5Data", "WindowData")
        ),
        layer("ImageData", "", "y label", runs.SOURCES["ImageData"]).replace(
            "shuffle: true", "new_height: 90000 new_width: 90000"
        ),
    ],
)
def test_a_net_beyond_the_memory_is_refused_as_it_is_built(tmp_path, text):
    runs.write_data(tmp_path)
    threads = set(threading.enumerate())
    message = r"net\.prototxt:\d+: layer .*not enough memory.*DRAGONLITE_MEMORY_LIMIT allows 32"
    with pytest.raises(LimitError, match=message):
        make_net(tmp_path, text)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("shape", [(1,) * 33, (2**21, 2**20), (0, 2**62, 2**62), (-1,)])
def test_shapes_that_no_blob_may_have(tmp_path, shape):
    with pytest.raises(ShapeError, match="cannot take the shape"):
        make_net(tmp_path, inputs(x=shape))


@pytest.mark.parametrize("read", [lambda path: caffe.Net(path, 1), dg.dnn.readNetFromCaffe])
def test_the_size_and_nesting_of_a_prototxt(tmp_path, read):
    with open("large.prototxt", "wb") as file:
        file.truncate(MAX_PROTOTXT_BYTES + 1)  # a hole, which takes no disk
    with pytest.raises(LimitError, match=r"large\.prototxt' is larger than the limit of 256"):
        read("large.prototxt")
    with pytest.raises(LimitError, match="/dev/zero"):
        read("/dev/zero")
    for opener in ("layer {", "my_param {", "param: ["):
        (tmp_path / "deep.prototxt").write_text("layer {" + opener * 3000)
        with pytest.raises(FormatError, match=r"deep\.prototxt:1"):
            read("deep.prototxt")


def test_files_that_would_not_fit(tmp_path):
    net = make_net(tmp_path, LENET)
    with open("large.caffemodel", "wb") as file:
        file.truncate(20 << 20)
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("data/ip1/0", (2**15, 2**15), "f4", chunks=True)
    Image.new("1", (4000, 4000)).save("large.png")
    for name in ("large.caffemodel", "large.h5"):
        with pytest.raises(LimitError, match=f"not enough memory for .*{re.escape(name)}"):
            net.copy_from(name)
    with pytest.raises(LimitError, match="an image of 4000 x 4000"):
        caffe.io.load_image("large.png")


def test_what_is_held_counts_until_it_is_dropped(tmp_path):
    def filled():
        net = make_net(tmp_path, inputs(x=(5 << 20,)))
        net.blobs["x"].data[-1] = 1
        return net

    gc.disable()  # a dropped net is a cycle, and must not wait for the collector
    try:
        first = filled()
        with pytest.raises(LimitError, match=r"20\.0 MiB beside the 20\.0 MiB in use"):
            filled()
        del first
        assert filled().blobs["x"].data[-1] == 1
    finally:
        gc.enable()


# On a GPU the pass has room, and only reading its output would fail.
@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.usefixtures("backend")
def test_a_net_works_after_an_output_that_did_not_fit(tmp_path):
    net = make_net(tmp_path, inputs(x=(1, 1, 8, 8)) + conv("x", "y", 64, 1), caffe.TEST)
    x = np.ones((1, 1, 8, 8))
    expected = net.forward(x=x)["y"].copy()
    net.blobs["x"].reshape(1, 1, 1000, 1000)
    with pytest.raises(LimitError, match=r"\(1, 1, 1000, 1000\)"):
        net.forward()
    net.blobs["x"].reshape(*x.shape)
    np.testing.assert_array_equal(net.forward(x=x)["y"], expected)


def test_training_goes_on_unchanged_after_temporaries_that_did_not_fit(tmp_path):
    text = inputs(x=(2, 1, 4, 4), label=(2,)) + conv("x", "y", 64, 1) + layer("BatchNorm", "y", "y")
    text += pool("y", "data", "pool: AVE global_pooling: true") + runs.classifier("Dropout")
    results = []
    for fails in (False, True):
        solver = make_solver(tmp_path, text)
        solver.step(2)
        if fails:
            solver.net.blobs["x"].reshape(2, 1, 1000, 1000)
            with pytest.raises(LimitError):
                solver.step(1)
            solver.net.blobs["x"].reshape(2, 1, 4, 4)
            feed(solver.net)
        solver.step(2)
        results.append(weights(solver.net))
    np.testing.assert_array_equal(*results)


@pytest.mark.usefixtures("reference")
def test_a_temporary_beyond_any_address(tmp_path):
    window = f"pool: AVE kernel_size: {2**31} pad: {2**30} stride: {2**31}"
    net = make_net(tmp_path, inputs(x=(1, 1, 4, 4)) + pool("x", "y", window))
    with pytest.raises(LimitError):
        net.forward()

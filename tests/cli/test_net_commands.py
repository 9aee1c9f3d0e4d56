"""`test`, `time`, `extract_features` and `device_query`."""

import re

import lmdb
import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.cli import device_query
from dragonlite.errors import DeviceError
from dragonlite.proto import caffe_pb2

TEST = "test -model net.prototxt -weights w.caffemodel"
EXTRACT = "extract_features w.caffemodel net.prototxt"


@pytest.fixture
def scores(command):
    """Saves weights, and gives NumPy's scores for the project's eight images."""
    weight = np.arange(16, dtype=np.float32).reshape(2, 8) / 10
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.params["ip"][0].data[...] = weight
    net.save("w.caffemodel")
    return np.tile(np.repeat(np.eye(2), 4, axis=1), (4, 1)) @ weight.T


def numbers(pattern, log):
    return [float(x) for x in re.findall(pattern.replace("?", r"([\d.e+-]+)"), log, re.MULTILINE)]


def test_the_precision_flag_reaches_the_net(command, scores, monkeypatch):
    nets = []
    monkeypatch.setattr(caffe.Net, "copy_from", lambda net, path: nets.append(net))
    command(f"{TEST} -iterations 1 -precision exact")
    assert {layer.precision for layer in nets[0]._assembly.layers} == {"exact"}


def test_scoring_gives_each_batch_and_the_means(command, scores):
    loss = np.mean(np.logaddexp(*scores.T) - scores[np.arange(8), np.arange(8) % 2])
    log = command(f"{TEST} -iterations 3")
    assert numbers(r"^Batch ?, right = 0.5$", log) == [0, 1, 2]
    assert numbers(r"^Batch \d, loss = ?$", log) == pytest.approx([loss] * 3, rel=1e-4)
    assert numbers(r"^Loss: ?$", log) == pytest.approx([loss], rel=1e-4)
    assert numbers(r"^loss = \S+ \(\* 1 = ? loss\)$", log) == pytest.approx([loss], rel=1e-4)
    assert log.endswith("\nright = 0.5\n")


@pytest.mark.usefixtures("scores")
@pytest.mark.parametrize("level", ["1", "3"])
def test_minloglevel_hides_all_but_the_results(command, monkeypatch, level):
    monkeypatch.setenv("GLOG_minloglevel", level)
    assert [line.split()[0] for line in command(TEST).splitlines()] == ["Loss:", "loss", "right"]


@pytest.mark.parametrize(("level", "kept"), [("0", "WI"), ("1", "W"), ("2", ""), ("junk", "WI")])
def test_minloglevel_in_training(project, command, monkeypatch, level, kept):
    net = project.folder / "net.prototxt"
    net.write_text(net.read_text().replace("batch_size: 8", "batch_size: 8 mirror: true"))
    monkeypatch.setenv("GLOG_minloglevel", level)
    log = command("train -solver solver.prototxt")
    assert ("mirror has no effect" in log) == ("W" in kept)
    assert ("Optimization Done." in log) == ("I" in kept)
    assert bool(log) == bool(kept)


def test_timing_covers_every_layer_and_adds_up(command):
    log = command("time -model net.prototxt -iterations 2")
    for direction in ("forward", "backward"):
        assert re.findall(rf"(\w+)\t{direction}:", log) == ["data", "ip", "loss"]
        total = sum(numbers(rf"\t{direction}: ? ms", log))
        assert numbers(rf"Average {direction.title()} pass: ?", log) == [pytest.approx(total, 1e-4)]
    (both,) = numbers("Average Forward-Backward: ? ms", log)
    assert numbers("Total Time: ? ms", log) == [pytest.approx(2 * both, 1e-4)]
    assert "Fused forward and backward:" in log


@pytest.mark.parametrize("flags", ["-phase TEST", "--stage=a,b --level=2"])
def test_timing_follows_the_state(command, flags):
    assert "accuracy\tforward" in command(f"time -model net.prototxt -iterations 1 {flags}")


def test_timing_a_deploy_net(project, command):
    (project.folder / "deploy.prototxt").write_text(
        'input: "x" input_shape { dim: 4 } layer { name: "r" type: "ReLU" bottom: "x" top: "y" }'
    )
    log = command("time -model deploy.prototxt -iterations 1")
    assert "Average Backward pass: 0 ms." in log
    assert "Fused forward and backward" not in log


def features(path):
    with lmdb.open(path, readonly=True) as database, database.begin() as reader:
        return {key: caffe_pb2.Datum.FromString(value) for key, value in reader.cursor()}


def test_extracted_features(command, scores):
    assert "16 query images for feature blob ip" in command(f"{EXTRACT} ip,data a,b 2 lmdb")
    stored = features("a")
    assert list(stored) == [b"%010d" % index for index in range(16)]
    values = [datum.float_data for datum in stored.values()]
    np.testing.assert_allclose(values, np.tile(scores, (2, 1)), rtol=1e-5)
    assert {(x.channels, x.height, x.width) for x in features("b").values()} == {(1, 2, 4)}


@pytest.mark.usefixtures("scores")
@pytest.mark.parametrize(
    ("line", "status", "complaint"),
    [
        ("test -model net.prototxt", 2, "weights"),
        ("test -model net.prototxt -weights=", 1, "--weights is empty"),
        (f"{TEST} -iterations 0", 2, "iterations"),
        ("test -model w.caffemodel -weights net.prototxt", 1, "the order of the arguments"),
        ("time -model nett.prototxt", 1, "did you mean 'net.prototxt'?"),
        ("time -model net.prototxt -phase VAL", 2, "VAL"),
        (f"{EXTRACT} fc7 a 1 lmdb", 1, "choose from data, label"),
        (f"{EXTRACT} ip,data a 1 lmdb", 1, "a different database for each blob"),
        (f"{EXTRACT} ip,data a,db 1 lmdb", 1, "'db' already exists"),
        ("device_query -gpu x", 1, "--gpu is 'x'"),
    ],
)
def test_mistakes_leave_no_files(project, command, line, status, complaint):
    before = set(project.folder.iterdir())
    assert complaint in command(line, status)
    assert set(project.folder.iterdir()) == before


def test_device_query_with_no_gpu(command, monkeypatch):
    def refuse(index):
        raise DeviceError("no GPU is available", fix="buy one")

    monkeypatch.setattr(device_query, "require_gpu", refuse)
    monkeypatch.setattr(device_query, "gpu_count", lambda: 0)
    cpu, gpu = command("device_query").splitlines()
    assert re.fullmatch(r"CPU: +\S+, \d+ threads", cpu)
    assert gpu == "no GPU is available; buy one"
    assert "DeviceError: no GPU" in command("device_query -gpu 0", 1)


@pytest.mark.gpu
def test_device_query_with_a_gpu(command):
    log = command("device_query -gpu 0")
    assert numbers("^Device id: +?$", log) == [0]
    assert numbers("^Warp size: +?$", log) == [32]

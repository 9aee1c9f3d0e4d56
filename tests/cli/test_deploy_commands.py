"""`dragonlite export` and `dragonlite predict`."""

import re
import sys

import numpy as np
import pytest
from PIL import Image

from dragonlite.cli import main
from dragonlite.onnx import checking
from tests.support.deploy import CLASSIFIER, DETECTOR, FEATURES, outputs, saved

FILES = "net.prototxt net.caffemodel"


@pytest.fixture(autouse=True)
def _quick_device(monkeypatch):
    monkeypatch.setenv("DRAGONLITE_DEVICE", "reference")


@pytest.fixture
def onnx():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx")


@pytest.fixture
def pixels(tmp_path, rng):
    """Those of a.png, as a batch."""
    image = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(image).save(tmp_path / "a.png")
    return image.transpose(2, 0, 1)[None].astype(np.float32)


@pytest.fixture
def predict(command, monkeypatch, capsys):
    """Gives the lines of stdout."""

    def run(line):
        monkeypatch.setattr(sys, "argv", f"dragonlite predict {FILES} {line}".split())
        with pytest.raises(SystemExit) as ending:
            main()
        written = capsys.readouterr()
        assert ending.value.code == 0, written.err
        return written.out.splitlines()

    return run


@pytest.mark.parametrize("text", [CLASSIFIER, DETECTOR], ids=["classifier", "detector"])
def test_export_writes_a_file_and_checks_it(command, tmp_path, onnx, text):
    net, *_ = saved(tmp_path, text)
    assert "ONNX Runtime gives the net's outputs" in command(f"export {FILES} net.onnx")
    assert [y.name for y in onnx.load("net.onnx").graph.output] == net.outputs


def test_export_takes_a_size_and_outputs(command, tmp_path, onnx):
    saved(tmp_path, FEATURES)
    assert "not checked" in command(f"export {FILES} a.onnx --size 12x10 --outputs conv --nocheck")
    (y,) = onnx.load("a.onnx").graph.output
    assert [d.dim_param or d.dim_value for d in y.type.tensor_type.shape.dim] == [
        "batch",
        4,
        10,
        12,
    ]


def test_a_failed_export_writes_nothing(command, tmp_path, onnx):
    saved(tmp_path, CLASSIFIER)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert "one of the files to read" in command(f"export {FILES} net.caffemodel", 1)
    assert "did you mean 'prob'" in command(f"export {FILES} a.onnx --outputs prop", 1)
    assert "layer 'ip'" in command(f"export {FILES} a.onnx --size 20x20", 1)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_the_check_notices_other_weights(command, tmp_path, onnx):
    net, *_ = saved(tmp_path, CLASSIFIER)
    command(f"export {FILES} net.onnx --nocheck")
    net.params["ip"][1].data[0] += 0.1
    with pytest.raises(checking.ExportError, match="output 'prob' is off by"):
        checking.largest_difference(net, (tmp_path / "net.onnx").read_bytes())


@pytest.mark.parametrize(
    ("flags", "step"), [("--mean 90,100,140", -1), ("--mean mean.npy --channels rgb", 1)]
)
def test_predict_shows_the_top_classes(predict, tmp_path, pixels, flags, step):
    net, *_ = saved(tmp_path, CLASSIFIER)
    mean = np.reshape([90, 100, 140], (3, 1, 1))
    np.save(tmp_path / "mean.npy", mean + np.zeros((3, 2, 2)))
    (tmp_path / "labels.txt").write_text("\n".join("abcde"))
    scores = outputs(net, data=(pixels[:, ::step] - mean) / 64)["prob"][0]
    best = np.argsort(-scores)[:2]
    title, *lines = predict(f"a.png {flags} --scale 1/64 --labels labels.txt --top 2")
    shown, names = zip(*map(str.split, lines), strict=True)
    assert (title, list(names)) == ("a.png", ["abcde"[i] for i in best])
    assert list(map(float, shown)) == pytest.approx(scores[best], abs=1e-4)


def test_predict_draws_a_detectors_boxes(predict, tmp_path, pixels):
    net, *_ = saved(tmp_path, DETECTOR)
    items = 'item { label: 1 display_name: "cat" } item { label: 2 name: "dog" }'
    (tmp_path / "map.prototxt").write_text(items)
    rows = outputs(net, data=pixels[:, ::-1] / 255)["boxes"][0, 0]
    _, label, score, *corners = rows[rows[:, 2].argmax()]
    title, *lines = predict(
        "a.png --scale 1/255 --threshold 0.3 --labels map.prototxt --output out"
    )
    assert re.fullmatch(rf"a\.png: {len(rows)} boxes, drawn in out.a\.boxes\.png", title)
    place = tuple(np.rint(np.multiply(corners, 8)).clip(0, 7).astype(int).tolist())
    assert lines[0] == f"  {['cat', 'dog'][int(label) - 1]} {score:.2f} at {place}"
    with Image.open("out/a.boxes.png") as drawn, Image.open("a.png") as plain:
        assert drawn.size == plain.size and drawn.tobytes() != plain.tobytes()


def test_predict_gives_each_picture_a_file_of_its_own(predict, tmp_path, pixels):
    saved(tmp_path, DETECTOR)
    (tmp_path / "a-2.png").write_bytes((tmp_path / "a.png").read_bytes())
    predict("a.png a.png a-2.png --output out")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"a.boxes.png", "a-2.boxes.png", "a-2-2.boxes.png"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("b.png", 1, "b.png"),
        ("a.png --mean 1,2", 1, "--mean has 2 channels"),
        ("a.png --blob pool", 1, "not one score for each class"),
        ("a.png --blob prop", 1, "did you mean 'prob'"),
        ("a.png --scale 1/0", 2, "a number or a fraction"),
        ("a.png --size 8", 2, "a width and a height"),
    ],
)
def test_predict_explains_a_mistake(command, tmp_path, pixels, line, status, message):
    saved(tmp_path, CLASSIFIER)
    assert message in command(f"predict {FILES} {line}", status)

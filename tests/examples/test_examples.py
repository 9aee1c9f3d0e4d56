"""The examples run, and learn."""

import gzip
import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
LENET = ROOT / "examples" / "fashion_mnist" / "train.py"
SAMPLE = LENET.with_name("sample")


def python(*arguments, cwd, status=0):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path, "GLOG_minloglevel": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stderr
    return result


def accuracy(result):
    return float(re.search(r"Final test accuracy: ([\d.]+)%", result.stdout)[1])


def example(name, *arguments, cwd):
    return python(ROOT / "examples" / f"{name}.py", "--epochs", *arguments, cwd=cwd)


def is_a_picture(path):
    with Image.open(path) as image:
        return len(image.convert("L").getcolors()) > 100


def test_scripted_convnet(tmp_path):
    assert accuracy(example("scripted_convnet", "1", cwd=tmp_path)) > 70


def test_char_lstm(tmp_path):
    result = example("char_lstm", "2", "--hidden", "32", cwd=tmp_path)
    # Knowing only how common each character is would give 3.1.
    assert float(re.search(r"Best validation loss: ([\d.]+)", result.stdout)[1]) < 2.6
    assert (tmp_path / "char_lstm_weights").is_file()
    assert is_a_picture(tmp_path / "char_lstm_gradients.png")


@pytest.mark.slow
def test_gpt(tmp_path):
    progress, *texts = python(
        ROOT / "examples/gpt.py", "--steps", "100", cwd=tmp_path
    ).stdout.split("\n\n", 1)
    assert float(progress.split()[-1]) < 2.6
    assert "And therefore " in texts[0]


def test_fine_tuning(tmp_path):
    result = example("fine_tuning", "1", cwd=tmp_path)
    assert "The frozen layers moved by 0\n" in result.stdout
    assert accuracy(result) > 70


def test_onnx_fine_tuning(tmp_path):
    assert accuracy(example("onnx_fine_tuning", "1", cwd=tmp_path)) > 70


def test_saliency(tmp_path):
    assert accuracy(example("saliency", "1", cwd=tmp_path)) > 70
    assert is_a_picture(tmp_path / "saliency.png")


@pytest.mark.slow
def test_shapes_detector(tmp_path):
    result = python(ROOT / "examples/shapes_detector/train.py", cwd=tmp_path)
    assert float(re.findall(r"mAP = ([\d.]+)", result.stderr)[-1]) > 0.85
    assert is_a_picture(tmp_path / "detections.png")


def test_lenet_on_the_sample(tmp_path):
    result = python(LENET, "--iterations", "200", cwd=tmp_path)
    assert "6,900 training and 1,000 test images" in result.stdout
    assert accuracy(result) > 70
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])


def test_lenet_on_a_folder_leaves_files_for_the_command(tmp_path):
    for path in SAMPLE.glob("*.xz"):
        content = lzma.decompress(path.read_bytes())
        if "labels" in path.name:
            (tmp_path / f"{path.stem}.gz").write_bytes(gzip.compress(content))
        else:
            (tmp_path / path.stem).write_bytes(content)
    python(LENET, "--data", ".", "--work", "kept", "--iterations", "1", cwd=tmp_path)

    solver = tmp_path / "kept" / "solver.prototxt"
    solver.write_text(re.sub(r"max_iter: \d+", "max_iter: 1", solver.read_text()))
    flags = ["--solver", solver.name, "--weights", "lenet.caffemodel"]
    log = python("-m", "dragonlite", "train", *flags, cwd=solver.parent).stderr
    assert "Test net output #0: accuracy" in log


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "has no train-images"), (b"<html>", "not an IDX file"), (b"\x1f\x8b", "unpacked")],
)
def test_lenet_on_a_bad_folder(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    problem, fix = python(LENET, "--data", ".", cwd=tmp_path, status=1).stderr.splitlines()
    assert complaint in problem
    assert fix.startswith("  fix: ")

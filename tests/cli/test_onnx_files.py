"""The subcommands that take a .onnx file."""

import json

import numpy as np
import pytest
from PIL import Image

import dragonlite as dg
from dragonlite import nn, ops

pytest.importorskip("onnx")
MEAN, STD = [100, 110, 120], [50, 60, 70]


@pytest.fixture
def scores(project, rng):
    """Writes a model and a picture, and gives the model's scores for that."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3, name="conv"), ops.relu, nn.Dense(16 * 36, 4))
    pixels = rng.integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(project.folder / "cat.png")
    x = np.float32((pixels - np.array(MEAN)) / STD).transpose(2, 0, 1)[None]
    inputs = {"input": dg.Tensor(shape=(None, 3, 8, 8))}
    dg.onnx.export(dg.function(inputs, model(*inputs.values())), project.folder / "m.onnx")
    return dg.function([], model(x))()[0]


def test_predict_and_quantize(scores, command):
    flags = "cat.png --mean 100,110,120 --std 50,60,70"
    assert "2 of 2 layers are in int8" in command(
        f"quantize m.onnx {flags} -o q.onnx", results=True
    )
    for name, tolerance in ("m", 1e-4), ("q", 0.1):
        _, score, _, label = command(f"predict {name}.onnx {flags} --top 1", results=True).split()
        assert (float(score), int(label)) == (
            pytest.approx(max(scores), abs=tolerance),
            scores.argmax(),
        )


def test_summary_draw_time_and_compile(scores, command, project):
    found = json.loads(command("summary m.onnx --json", results=True))
    assert (found["parameters"], found["layers"][0]["shapes"]) == (448 + 2308, [[1, 16, 6, 6]])
    assert "2x16x6x6" in command("summary m.onnx --shape input=2x3x8x8", results=True)
    command("draw m.onnx m.svg")
    assert "conv/weight" in (project.folder / "m.svg").read_text()
    assert "Conv" in command("time --model m.onnx --iterations 2")
    command("compile m.onnx -o out")
    assert (project.folder / "out" / "net.o").stat().st_size > 1000

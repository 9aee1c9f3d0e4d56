import json
import shutil
import struct
import sys

import numpy as np
import pytest
import typer.main
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.cli import main
from dragonlite.cli.app import app
from dragonlite.report.logs import read_run

DEPLOY = """
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 3, 6, 6] } } }
layer { name: "a\\033[2J\\n" type: "Convolution" bottom: "x" top: "a" param { name: "w" }
        convolution_param { num_output: 3 kernel_size: 3 bias_term: false } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "b" type: "Convolution" bottom: "a" top: "b" param { name: "w" }
        convolution_param { num_output: 3 kernel_size: 3 bias_term: false } }
"""


@pytest.fixture
def summary(project, monkeypatch, capsys):
    """Gives stdout and stderr."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("GLOG_minloglevel", "0")
    (project.folder / "deploy.prototxt").write_text(DEPLOY)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["dragonlite", "summary", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == 0
        return capsys.readouterr()

    return run


def test_the_figures_of_each_layer(summary):
    found = json.loads(summary("deploy.prototxt --json").out)
    assert [(x["tops"], x["parameters"], x["flops"], x["bytes"]) for x in found["layers"]] == [
        ({"x": [2, 3, 6, 6]}, 0, 0, 4 * 216),
        ({"a": [2, 3, 4, 4]}, 81, 2 * 96 * 27, 4 * 96),
        ({"a": [2, 3, 4, 4]}, 0, 96, 0),
        ({"b": [2, 3, 2, 2]}, 0, 2 * 24 * 27, 4 * 24),
    ]
    assert (found["parameters"], found["flops"], found["bytes"]) == (81, 6576, 1344)
    table = summary("deploy.prototxt --shape x=1x3x9x9").out.splitlines()
    assert table[5].split()[:4] == ["a\\x1b[2J\\n", "Convolution", "1x3x7x7", "81"]


@pytest.mark.filterwarnings("always")
def test_ranges_and_nans(summary):
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.params["ip"][0].data[...] = 0.5
    net.params["ip"][0].data[0, :3] = np.nan, np.inf, -2
    net.save("w.caffemodel")
    net.save_hdf5("w.h5")
    row = "-2 to 0.5; 0 to 0  1 NaN, 1 infinite"
    assert row in summary("net.prototxt w.caffemodel").out
    weight, _ = json.loads(summary("net.prototxt w.h5 --json").out)["layers"][1]["weights"]
    assert weight == {"shape": [2, 8], "min": -2, "max": 0.5, "nan": 1, "infinite": 1}
    assert "not in the file" in summary("deploy.prototxt w.h5").out
    assert "(2, 3), but (2, 8) in the" in summary("net.prototxt w.h5 --shape data=8x3").err


@pytest.mark.filterwarnings("always")
def test_a_net_whose_database_is_absent(project, summary, command):
    assert "8x1x2x4, 8 " in summary("net.prototxt").out
    shutil.rmtree("db")
    out, err = summary("net.prototxt")
    assert "8x3x224x224, 8 (assumed)" in out
    assert "--shape data=8x3x224x224 is assumed" in err
    out, err = summary("net.prototxt --shape data=5x1x2x4")
    assert "5x1x2x4, 5 " in out
    assert "assumed" not in out + err
    path = project.folder / "net.prototxt"
    path.write_text(path.read_text().replace("scale: 0.004", "crop_size: 7 force_gray: true"))
    assert "8x1x7x7, 8 (assumed)" in summary("net.prototxt").out
    assert "Wrote net.png" in command("draw net.prototxt net.png")
    with Image.open("net.png") as picture:
        assert picture.height > picture.width


@pytest.mark.filterwarnings("always")
def test_a_python_layer_that_is_absent_leaves_a_gap(project, summary):
    layer = 'layer { name: "p" type: "Python" top: "p" python_param { module: "gone" layer: "L" } }'
    (project.folder / "p.prototxt").write_text(layer)
    out, err = summary("p.prototxt")
    assert "At least: 0 parameters" in out
    assert "'gone' cannot be imported" in err
    assert "Total: " in summary("p.prototxt --shape p=2x2").out


@pytest.mark.usefixtures("summary")
@pytest.mark.parametrize(
    ("line", "status", "complaint"),
    [
        ("summary deploy.prototxt --shape x=1x3x2x2", 1, "deploy.prototxt:3: layer 'a"),
        ("summary net.prototxt --shape dta=1x2", 1, "did you mean 'data'?"),
        ("summary net.prototxt --shape data=1,2", 2, "data=64x1x28x28"),
        ("summary net.prototxt absent.caffemodel", 1, "does not exist"),
        ("draw net.prototxt net.prototxt", 1, "format 'prototxt'"),
        ("plot net.prototxt -o out.png", 1, "has no training figures"),
        ("plot net.prototxt", 2, "Missing option"),
        ("train --solver solver.prototxt --tensorboard net.prototxt", 1, "cannot write in"),
    ],
)
def test_mistakes(command, line, status, complaint):
    assert complaint in command(line, status)


def test_timing_shows_what_was_fused_and_writes_a_trace(project, command, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_DEVICE", "cpu")
    (project.folder / "two.prototxt").write_text(
        'input: "x" input_shape { dim: 9 }'
        'layer { name: "a\\033[2J\\n" type: "TanH" bottom: "x" top: "a" }'
        'layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }'
        'layer { name: "flat" type: "Flatten" bottom: "a" top: "f" flatten_param { axis: 0 } }'
    )
    log = command("time --model two.prototxt --iterations 1 --trace t.json")
    rows = {line.split()[0]: line for line in log.partition("Fused ms")[2].splitlines()}
    assert rows["a\\x1b[2J\\n"].endswith("with relu")
    assert rows["relu"].endswith("in a\\x1b[2J\\n")
    assert rows["flat"].endswith("no kernel")
    assert "\x1b" not in log
    events = json.loads((project.folder / "t.json").read_text())["traceEvents"]
    alone, fused = ([x["name"] for x in events if x["tid"] == track] for track in (1, 2))
    assert alone[1:] == ["input", "a\x1b[2J\n", "relu", "flat"]
    assert "a\x1b[2J\n + relu" in fused


def board_curves(folder):
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.glob("*tfevents*")
    content, curves = path.read_bytes(), {}
    while content:
        (size,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        for value in event.summary.value:
            curves.setdefault(value.tag, {})[event.step] = value.simple_value
    return curves


def test_tensorboard_and_the_plot_have_the_logs_figures(project, command):
    log = command("train --solver solver.prototxt --tensorboard runs/a")
    (project.folder / "train.log").write_text(log)
    logged, board = read_run("train.log").curves, board_curves(project.folder / "runs/a")
    assert set(board) == {"loss", "lr", "train/loss", "test/loss", "test/right"}
    assert list(board["test/loss"]) == [0, 10, 20]
    assert board["test/loss"] == pytest.approx(logged["loss", "test"], 1e-4)
    assert board["lr"] == pytest.approx(logged["lr", "train"])
    command("plot train.log -o curves.png")
    with Image.open("curves.png") as picture:
        assert picture.width > picture.height


def test_tensorboard_from_a_script(tmp_path):
    with dg.train.TensorBoard(tmp_path) as board:
        board.log(3, step=np.float32(0.5))
        assert board_curves(tmp_path) == {"step": {3: 0.5}}
        with pytest.raises(dg.Error, match="single numbers"):
            board.log(4, loss=[1, 2])
    with pytest.raises(dg.Error, match="closed"):
        board.log(5, loss=1)


def test_every_command_and_flag_has_help():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help, name
        assert [x.name for x in command.params if not x.help] == [], name

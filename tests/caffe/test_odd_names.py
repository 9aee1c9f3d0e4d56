"""Names from a user's files stay text: in generated code, file names, logs and CSV."""

import csv
import os

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.backends.cpu.codegen import llvm
from dragonlite.train import MetricLogger
from tests.support.nets import SGD, dense, inputs, layer, make_net, make_solver, weights

# As a prototxt spells it.
ODD = r"odd\"; */ }\nI0101 forged \033[2J %s {0} $(x) @kernel"


def classifier(name):
    text = inputs(x=(2, 3), label=(2,)) + dense("x", "N1", 3)
    text += layer("SoftmaxWithLoss", "N1 label", "N2")
    return f'name: "{name}" ' + text.replace("N1", f"{name}1").replace("N2", f"{name}2")


def test_generated_code_does_not_depend_on_names(tmp_path, monkeypatch):
    sources, add = [], llvm.Compiler.add

    def recording(compiler, text):
        sources.append(text)
        return add(compiler, text)

    monkeypatch.setattr(llvm.Compiler, "add", recording)
    results = []
    for name in (ODD, "plain"):
        solver = make_solver(tmp_path, classifier(name))
        solver.step(1)
        results.append(weights(solver.net))
    assert sources
    assert not any("forged" in text for text in sources)
    np.testing.assert_array_equal(*results)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_names_neither_choose_files_nor_forge_log_lines(tmp_path, monkeypatch, capsys, form):
    (folder := tmp_path / "run").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GLOG_minloglevel", "0")
    settings = f"{SGD} display: 1 debug_info: true max_iter: 1 snapshot_format: {form}"
    make_solver(folder, classifier(f"../{ODD}"), settings).solve()
    log = capsys.readouterr().err
    assert r"}\nI0101 forged \x1b[2J %s {0}" in log
    assert all(line.isprintable() and ".cpp:0] " in line for line in log.splitlines())
    assert os.listdir(tmp_path) == ["run"]
    assert {name.split(".")[0] for name in os.listdir()} == {"net", "solver", "solver_iter_1"}


def test_an_error_keeps_to_its_lines(tmp_path):
    with pytest.raises(dg.Error, match="forged") as caught:
        make_net(tmp_path, inputs(x=(1,)) + layer(ODD, "x", "y", name=ODD))
    assert [line.isprintable() for line in str(caught.value).split("\n")] == [True, True]


def test_a_spreadsheet_takes_no_name_for_a_formula(tmp_path):
    names = ["=1+1", "@sum", "-loss", 'a,"b"\nc']
    with MetricLogger(names, ["%s", "%g", "%+g", "%s"], tmp_path / "log.csv") as logger:
        logger.log(**dict(zip(names, ["+A1", -0.5, 2, "-inf"], strict=True)))
    with open(tmp_path / "log.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=1+1", "'@sum", "'-loss", 'a,"b"\nc'], ["'+A1", "-0.5", "+2", "-inf"]]


@pytest.mark.parametrize("value", ["0", "off", "false"])
def test_the_switch_refuses_python_layers_before_any_import(tmp_path, monkeypatch, value):
    (tmp_path / "stranger.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DRAGONLITE_PYTHON_LAYERS", value)
    text = layer("Python", "", "y", 'python_param { module: "stranger" layer: "Layer" }')
    (tmp_path / "solver.prototxt").write_text(f"net_param {{ {text} }} {SGD}")

    def through_dnn():
        net = dg.dnn.readNetFromCaffe((inputs(x=(1, 1)) + text).encode())
        net.setInput(np.ones((1, 1), np.float32))
        net.forward()

    for build in (
        lambda: make_net(tmp_path, text),
        lambda: caffe.get_solver(tmp_path / "solver.prototxt"),
        through_dnn,
    ):
        with pytest.raises(dg.Error, match=f"DRAGONLITE_PYTHON_LAYERS is {value}"):
            build()

"""Command lines that Caffe's tools take, and output that no terminal gets."""

import io
import sys
from pathlib import Path

import pytest

from dragonlite.caffe.compat import glog
from dragonlite.cli import main
from dragonlite.cli.gflags import for_typer


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-gpu 0 --solver s train -resume", "train --gpu=0 --solver=s --resume"),
        ("train -logtostderr -v 3 --stderrthreshold=0 -nolog_prefix -model=", "train"),
        ("time -phase= --level -1", "time --level=-1"),
        ("convert_imageset -check-size=F a -gray", "convert_imageset --nocheck_size a --gray"),
        ("predict --mean -5 -top=2 -- -gray", "predict --mean -5 --top=2 -- -gray"),
        ("-version", "--version"),
    ],
)
def test_spellings(line, words):
    assert for_typer(line.split()) == words.split()


def test_flags_of_other_commands_are_ignored_with_a_warning(command, project, reference):
    project.write_solver(max_iter=1)
    Path("flags").write_text("# mine\r\n--solver=solver.prototxt\r\n\r\n-iterations=9\r\n")
    log = command("train -model absent -flagfile flags --log_dir logs")
    assert all(
        x in log for x in ("ignores --model", "ignores --iterations", "--log_dir is ignored")
    )
    assert "tiny_iter_1.caffemodel" in project.snapshots()


def test_minloglevel_as_a_flag(command, project, monkeypatch, reference):
    monkeypatch.setattr(glog._settings, "least_severity", None)
    project.write_solver(max_iter=1)
    assert command("train -solver solver.prototxt --minloglevel=1") == ""


def test_a_name_that_a_windows_pipe_cannot_hold(tmp_path, monkeypatch):
    (tmp_path / "net").write_text('name: "é猫" input: "x" input_dim: [1, 1, 1, 1]', "utf-8")
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, "cp1252", write_through=True))
    monkeypatch.setattr(sys, "argv", ["dragonlite", "summary", str(tmp_path / "net")])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert pipe.getvalue().decode("cp1252").startswith("é\\u732b, TEST")

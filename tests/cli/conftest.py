"""A small net to train, and ways to run the command on it, in this process or in another."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dragonlite.caffe.data import write_lmdb
from dragonlite.cli import main

ROOT = Path(__file__).resolve().parents[2]
# Only a guard against a hang.
PATIENCE = 300

NET = """name: "Tiny"
layer {
  name: "data" type: "Data" top: "data" top: "label"
  data_param { source: "db" backend: LMDB batch_size: 8 } transform_param { scale: 0.004 }
}
layer {
  name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
  inner_product_param { num_output: 2 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
layer {
  name: "accuracy" type: "Accuracy" bottom: "ip" bottom: "label" top: "right"
  include { phase: TEST }
  include { stage: "a" stage: "b" min_level: 2 }
}
"""
SOLVER = {
    "net": '"net.prototxt"',
    "base_lr": 0.1,
    "momentum": 0.9,
    "lr_policy": '"fixed"',
    "max_iter": 20,
    "display": 10,
    "test_iter": 1,
    "test_interval": 10,
    "snapshot_prefix": '"tiny"',
    "random_seed": 1,
}


class Project:
    """A folder with a net, its data and solver.prototxt."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        # One batch, so that a resumed run reads the same images. The bright row is the class.
        labels = np.arange(8) % 2
        images = np.zeros((8, 1, 2, 4), np.uint8)
        images[np.arange(8), 0, labels] = 250
        write_lmdb(folder / "db", images, labels)
        (folder / "net.prototxt").write_text(NET)
        self.write_solver()

    def write_solver(self, **changes):
        """A field that is None is left out."""
        fields = (SOLVER | changes).items()
        lines = [f"{name}: {value}\n" for name, value in fields if value is not None]
        (self.folder / "solver.prototxt").write_text("".join(lines))

    def start(self, *arguments, stderr=subprocess.PIPE, **variables):
        """It sees no GPU and none of the caller's settings, unless `variables` say otherwise."""
        settings = re.compile(r"DRAGONLITE_(STRICT|DEVICE)|GLOG_.*|FORCE_COLOR|TTY_.*")
        inherited = {name: x for name, x in os.environ.items() if not settings.fullmatch(name)}
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        fixed = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "TERM": "xterm", "COLUMNS": "80"}
        process = subprocess.Popen(
            [sys.executable, "-m", "dragonlite", *arguments],
            cwd=self.folder,
            env=inherited | fixed | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.processes.append(process)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def train(self, *flags, status=0, **variables):
        """What `dragonlite train` writes to stderr."""
        result = self.run("train", "--solver", "solver.prototxt", *flags, **variables)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    def snapshots(self):
        return sorted(path.name for path in self.folder.glob("tiny_iter_*"))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for process in project.processes:
        with process:
            process.kill()


@pytest.fixture
def command(project, monkeypatch, capsys):
    """Runs a line in this process, in the project's folder.

    Gives stderr with no log prefixes; or stdout, for a command that prints `results`.
    """
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("GLOG_minloglevel", "0")

    def run(line, status=0, program="dragonlite", results=False):
        monkeypatch.setattr(sys, "argv", [program, *line.split()])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        written = capsys.readouterr()
        assert (ending.value.code, bool(written.out)) == (status, results), written.err
        if results:
            return written.out
        return re.sub(r"(?m)^[IW]\d{4} \S+ +\d+ \S+\] ", "", written.err)

    return run

"""The small tools of a training script: logs, means, tables, devices and activations."""

import math
import subprocess
import sys

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, train
from dragonlite.errors import ArgumentError, DTypeError, FileError, FormatError
from tests.support.graphs import assert_close


def test_the_toolkit_loads_on_first_use():
    code = (
        "import sys, dragonlite as dg; print('dragonlite.train' in sys.modules, dg.train.norm(2))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False 2.0\n"


def test_a_log_is_written_row_by_row(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("old")
    with train.MetricLogger(["epoch", "note"], ["%d", "%s"], path) as log:
        assert path.read_bytes() == b"epoch,note\r\n"
        log.log(note=(1, 2), epoch=3, spare=0)
        with pytest.raises(KeyError, match="no value for 'note'"):
            log.log(epoch=4)
        with pytest.raises(ArgumentError, match="cannot be written as '%d'"):
            log.log(epoch="x", note=0)
        assert path.read_bytes() == b'epoch,note\r\n3,"(1, 2)"\r\n'
    with pytest.raises(FileError, match="closed"):
        log.log(epoch=5, note=0)
    for names, formats in [(["a", "b"], ["%d"]), (["a", "a"], ["%d", "%d"]), ("ab", "%d")]:
        with pytest.raises(ArgumentError):
            train.MetricLogger(names, formats, path)
    assert path.stat().st_size
    with pytest.raises(FileError, match="create the folder"):
        train.MetricLogger(["a"], ["%d"], tmp_path / "missing" / "log.csv")


def test_a_running_mean():
    mean = train.CMA()
    assert (mean.cma, mean.t) == (0, 0)
    for value in (1, np.float32(2), 6):
        mean.update(value)
    assert (mean.cma, mean.t) == (3, 3)


@pytest.mark.parametrize(
    ("x", "n", "expected"),
    [
        ([[3, -4]], 2, 2.5),
        ([3, -4], 1, 3.5),
        ([3, -4], math.inf, 2),
        ([], 2, 0),
        ([0, 0], 2, 0),
        (np.array([-128], "int8"), 2, 128),
        ([3 * 2**40, 4 * 2**40], 2, 2.5 * 2**40),
        ([3e200, 4e200], 2, 2.5e200),
    ],
)
def test_norm(x, n, expected):
    assert train.norm(x, n) == pytest.approx(expected)


def test_dictionaries(tmp_path, capsys):
    path = tmp_path / "vocabulary.txt"
    path.write_text("{'a': 0,\n 'é': 1, 'c': 1}\n", encoding="utf-8")
    assert train.load_dict(path)["é"] == 1
    assert train.invert_dict(train.load_dict(path)) == {0: "a", 1: "c"}
    for text in ("{'a': print('ran')}", "[1]", "{'a': ", "{[]: 1}"):
        path.write_text(text)
        with pytest.raises(FormatError, match=r"vocabulary\.txt.*not a dict literal"):
            train.load_dict(path)
    assert not capsys.readouterr().out


def test_devices():
    devices = train.parse_ctx("gpu0,gpu:1, GPU12 cuda,cpu")
    expected = [("gpu", 0), ("gpu", 1), ("gpu", 12), ("gpu", 0), ("cpu", 0)]
    assert [(device.kind, device.index) for device in devices] == expected
    for text in ("", "gpu0,1", "gpu:", "gpu-1", "tpu0", "gpu0,"):
        with pytest.raises(ArgumentError, match="is not a device"):
            train.parse_ctx(text)


def test_activations():
    x = np.array([-2, 0, 3], "float32")
    formulas = {
        None: x,
        "leaky": np.maximum(x, x / 10),
        "relu": np.maximum(x, 0),
        "sigmoid": 1 / (1 + np.exp(-x)),
        "tanh": np.tanh(x),
        "softrelu": np.log1p(np.exp(x)),
        "softsign": x / (1 + np.abs(x)),
    }
    for name, expected in formulas.items():
        assert_close(dg.function([], train.get_activation(name)(dg.constant(x)))(), expected)
    assert train.get_activation(abs) is abs
    with pytest.raises(ValueError, match="'leaky', 'relu', 'sigmoid'"):
        train.get_activation("gelu")


def test_repeated_modules_share_nothing():
    copies = train.repeat_module(nn.Dense, 2, 2, n=3, name="fc")
    assert len({copy.weight.name for copy in copies}) == 3
    assert len({copy.weight.get_value().tobytes() for copy in copies}) == 3
    with pytest.raises(DTypeError, match="needs a class"):
        train.repeat_module(copies[0], n=2)

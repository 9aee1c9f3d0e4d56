"""The lines that `debug_info` logs, for a net and for a solver."""

import re

import numpy as np
import pytest

from tests.support.graphs import assert_close
from tests.support.nets import LENET, SGD, dense, inputs, make_net, make_solver, weights


@pytest.fixture
def logged(monkeypatch, capsys):
    """Gives the messages since the last call."""
    monkeypatch.setenv("GLOG_minloglevel", "0")
    return lambda: [x.split("] ", 1)[1].strip() for x in capsys.readouterr().err.splitlines()]


def test_a_net_logs_mean_magnitudes(tmp_path, backend, logged):
    text = inputs(x=(1, 2)) + dense("x", "y", 1, outside='loss_weight: 2 param { name: "w" }')
    net = make_net(tmp_path, "debug_info: true force_backward: true\n" + text)
    net.params["y"][0].data[...], net.params["y"][1].data[...] = [3, -4], 0
    net.forward(x=[[6, 8]])
    net.backward()
    assert logged() == [
        "[Forward] Layer input, top blob x data: 7",
        "[Forward] Layer y, top blob y data: 14",
        "[Forward] Layer y, param blob w data: 3.5",
        "[Forward] Layer y, param blob 1 data: 0",
        "[Backward] Layer y, bottom blob x diff: 7",
        "[Backward] Layer y, param blob 0 diff: 14",
        "[Backward] Layer y, param blob 1 diff: 2",
        f"[Backward] All net params (data, diff): L1 norm = (7, 30); L2 norm = (5, {404**0.5:g})",
    ]
    make_net(tmp_path, text).forward()
    assert not logged()


def test_a_solver_logs_when_it_displays_and_trains_as_without(tmp_path, backend, logged):
    solver, loud = make_solver(tmp_path, LENET, f"{SGD} debug_info: true display: 2"), []
    for _ in range(4):
        solver.step(1)
        found = re.findall(r"Layer loss, top blob loss data: (\S+)", "\n".join(logged()))
        loud.append(len(found))
        if found:
            assert_close(np.float64(found[0]), solver.net.blobs["loss"].data)
    assert loud == [1, 0, 1, 0]
    quiet = make_solver(tmp_path)
    quiet.step(4)
    assert_close(weights(solver.net), weights(quiet.net))

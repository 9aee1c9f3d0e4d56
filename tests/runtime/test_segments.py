"""How many programs a step runs: Python cuts a graph where it stands, and the rest stays fused."""

import numpy as np
import pytest

import dragonlite as dg
from tests.support.graphs import assert_close
from tests.support.nets import LENET, in_layer_mode, make_solver, programs_in_a_step, weights
from tests.support.python_layers import python

pytestmark = pytest.mark.usefixtures("python_layers")


def relayed(blob, reader):
    """LeNet, with a Python layer between `blob` and the layer that reads it."""
    text = LENET.replace(f'bottom: "{blob}"', 'bottom: "relayed"')
    start = f'layer {{ name: "{reader}"'
    return text.replace(start, python("Relay", blob, "relayed") + start)


def programs_in_a_round(backend, action):
    """Once the net has learned what the loop does."""
    for _ in range(4):
        action()
    before = backend.runs
    action()
    return backend.runs - before


@pytest.mark.parametrize(
    ("text", "programs"),
    [(LENET, None), (relayed("label", "loss"), None), (relayed("pool1", "conv2"), 4)],
    ids=["no Python", "Python reads the labels", "Python in the middle"],
)
def test_a_solvers_step(text, programs, tmp_path, backend):
    solver, plain = make_solver(tmp_path, text), make_solver(tmp_path)
    assert programs_in_a_round(backend, lambda: solver.step(1)) == (
        programs or programs_in_a_step(backend)
    )
    plain.step(5)
    assert_close(weights(solver.net), weights(plain.net), 1e-4)


def test_a_step_by_hand_is_forward_backward_and_update(tmp_path, backend):
    solver, plain = make_solver(tmp_path), make_solver(tmp_path)

    def step():
        solver.net.clear_param_diffs()
        solver.net.forward()
        solver.net.backward()
        solver.apply_update()

    assert programs_in_a_round(backend, step) == 3
    plain.step(5)
    assert_close(weights(solver.net), weights(plain.net), 1e-4)


def test_a_dream_runs_one_program_each_way(tmp_path, backend):
    net = make_solver(tmp_path, "force_backward: true\n" + LENET).net

    def dream():
        net.forward(end="pool2")
        net.blobs["pool2"].diff[...] = net.blobs["pool2"].data
        net.backward(start="pool2")
        net.blobs["data"].data[...] += net.blobs["data"].diff / 100

    assert programs_in_a_round(backend, dream) == 2


def test_a_habit_of_editing_a_blob_becomes_cuts_round_its_reader(tmp_path, backend):
    net, twin = make_solver(tmp_path).net, in_layer_mode(make_solver(tmp_path).net)

    def edit_between_passes(net):
        net.clear_param_diffs()
        net.forward()
        net.blobs["pool2"].data[...] *= 2
        net.backward()

    fused = programs_in_a_round(backend, lambda: edit_between_passes(net))
    assert fused == 6 < programs_in_a_round(backend, lambda: edit_between_passes(twin))
    assert_close(net.params["ip1"][0].diff, twin.params["ip1"][0].diff, 1e-4)


def test_a_host_operator_cuts_a_function_in_two(backend):
    x = dg.Tensor("x", (4,))
    doubled = dg.ops.tanh(x) * 2
    function = dg.function(x, dg.ops.exp(doubled[doubled > 0]).sum())
    values = np.float32([-1, 1, 2, -2])
    assert programs_in_a_round(backend, lambda: function(values)) == 2
    assert_close(function(values), np.exp(2 * np.tanh(values[1:3])).sum())

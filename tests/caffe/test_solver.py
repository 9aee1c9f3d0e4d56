"""Training: the update, the schedule, test nets, snapshots and bad settings."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.errors import FormatError, NonFiniteError
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for
from tests.support.graphs import assert_close
from tests.support.nets import (
    LENET,
    SGD,
    dense,
    feed,
    inputs,
    make_solver,
    programs_in_a_step,
    weights,
)

# The loss is the weight plus the bias, so each has a gradient of 1.
LINEAR = inputs(x=(1, 1)) + dense("x", "y", 1, outside="loss_weight: 1")


def twenty_steps(folder):
    solver, losses = make_solver(folder), []
    for number in range(20):
        feed(solver.net, number % 2)
        solver.step(1)
        losses.append(float(solver.net.blobs["loss"].data))
    return losses, weights(solver.net)


def test_twenty_steps_of_lenet_agree_with_the_reference(tmp_path, compiled):
    reference = backend_for(Device("reference"))
    before = np.array([compiled.runs, reference.runs])
    losses, learned = twenty_steps(tmp_path)
    programs = 20 * programs_in_a_step(compiled)
    assert ([compiled.runs, reference.runs] - before).tolist() == [programs, 0]
    with dg.device_scope("reference"):
        right_losses, right_weights = twenty_steps(tmp_path)
    assert ([compiled.runs, reference.runs] - before).tolist() == [programs, 40]
    assert losses[-1] < losses[1] / 2
    assert_close(losses, right_losses, 1e-4)
    assert_close(learned, right_weights, 1e-4)


def test_a_step_equals_forward_backward_and_update_by_hand(tmp_path, backend):
    solver, by_hand = make_solver(tmp_path, LENET, f"{SGD} iter_size: 3"), make_solver(tmp_path)
    solver.step(3)
    for _ in range(3):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert_close(weights(solver.net), weights(by_hand.net))


@pytest.mark.parametrize(
    ("policy", "rates"),
    [
        ('"fixed"', [1, 1, 1, 1]),
        ('"step" gamma: 0.5 stepsize: 2', [1, 1, 0.5, 0.5]),
        ('"multistep" gamma: 0.5 stepvalue: [1, 3]', [1, 0.5, 0.5, 0.25]),
        ('"exp" gamma: 0.5', [1, 0.5, 0.25, 0.125]),
        ('"inv" gamma: 1 power: 2', [1, 1 / 4, 1 / 9, 1 / 16]),
        ('"poly" power: 2 max_iter: 4', [1, 9 / 16, 1 / 4, 1 / 16]),
        ('"sigmoid" gamma: -1 stepsize: 2', 1 / (1 + np.exp([-2, -1, 0, 1]))),
    ],
)
def test_rate_policies(policy, rates, tmp_path, reference):
    solver = make_solver(tmp_path, LINEAR, f"base_lr: 1 lr_policy: {policy}")
    for rate in rates:
        solver.step(1)
        assert_close(solver.net.params["y"][1].diff, [float(rate)])


def test_a_frozen_parameter_stays(tmp_path, backend):
    text = inputs(x=(1, 1)) + dense("x", "y", 1, outside="loss_weight: 1 param { lr_mult: 0 }")
    solver = make_solver(tmp_path, text)
    before = weights(solver.net)
    solver.step(2)
    assert (weights(solver.net) == before).tolist() == [True, False]


def test_test_nets_use_the_trained_weights(tmp_path, backend):
    solver, seen = make_solver(tmp_path, LENET, f"{SGD} test_iter: 2 test_interval: 2"), {}
    solver.progress.tested = lambda iteration, net, outputs: seen.update({iteration: outputs})
    solver.step(3)
    assert list(seen) == [0, 2]
    assert_close(seen[2][0].value, solver.net.blobs["loss"].data)


def test_resuming_from_a_snapshot_continues_exactly(tmp_path, backend):
    settings = SGD.replace('"fixed"', '"multistep" gamma: 0.5 stepvalue: [1, 2, 4]')
    settings += " snapshot: 3 max_iter: 5"
    straight = make_solver(tmp_path, LENET, settings)
    straight.solve()
    names = [f"solver_iter_{n}.{kind}" for n in (3, 5) for kind in ("caffemodel", "solverstate")]
    assert sorted(path.name for path in tmp_path.glob("*_iter_*")) == names

    moved = tmp_path / "moved"
    moved.mkdir()
    for name in names:
        (tmp_path / name).rename(moved / name)
    resumed = make_solver(tmp_path, LENET, settings)
    resumed.solve(moved / "solver_iter_3.solverstate")
    assert resumed.iter == 5
    np.testing.assert_array_equal(weights(resumed.net), weights(straight.net))
    with pytest.raises(FormatError, match="history has 8 arrays"):
        make_solver(tmp_path, LINEAR).restore(moved / "solver_iter_3.solverstate")


def test_a_nan_loss_leaves_the_weights_alone(tmp_path, backend):
    solver = make_solver(tmp_path, LINEAR)
    solver.step(2)
    before = weights(solver.net)
    solver.net.blobs["x"].data[...] = np.nan
    with pytest.raises(NonFiniteError, match="at iteration 2"):
        solver.step(1)
    np.testing.assert_array_equal(weights(solver.net), before)


@pytest.mark.parametrize(
    ("setting", "cause", "remedy"),
    [
        ('lr_policy: "stepp"', "unknown lr_policy", "did you mean 'step'"),
        ('lr_policy: "step"', "needs a stepsize", "set stepsize"),
        ("iter_size: 0", "below 1", "1 or more"),
        ("base_rl: 1", "base_rl", "base_lr"),
        ('regularization_type: "L3" weight_decay: 1', "unknown regularization", "'L2' or 'L1'"),
        ("test_iter: 1 test_interval: 0", "1 test nets", "test_interval"),
        ('snapshot: 1 snapshot_prefix: "no/such/x"', "cannot be written", "create the folder"),
    ],
)
def test_a_bad_solver_gives_file_line_and_remedy(setting, cause, remedy, tmp_path):
    with pytest.raises(dg.Error) as caught:
        make_solver(tmp_path, LINEAR, setting).step(1)
    assert str(caught.value).startswith(f"{tmp_path / 'solver.prototxt'}:3: ")
    assert cause in caught.value.message
    assert remedy in caught.value.fix


def test_reading_the_rate_does_not_count_as_a_drop(tmp_path):
    settings = 'base_lr: 1 lr_policy: "multistep" gamma: 0.5 stepvalue: [2, 4, 6]'
    solver = make_solver(tmp_path, settings=settings)
    solver.iter = 5
    assert [solver.lr, solver.lr] == [0.5, 0.5]

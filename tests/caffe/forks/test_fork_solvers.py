"""The forks' fields of a solver."""

import numpy as np
import pytest

from tests.support.nets import inputs, layer, make_solver

# The loss is the sum of the weights, so each has a gradient of 1.
LINEAR = layer("Parameter", "", "w", "parameter_param { shape { dim: 4 } } loss_weight: 1")


def steps_taken(tmp_path, settings, count, start=0.0):
    solver, taken = make_solver(tmp_path, LINEAR, settings), []
    weights = solver.net.params["w"][0].data
    weights[...] = start
    for _ in range(count):
        before = weights[0]
        solver.step(1)
        taken.append(before - weights[0])
    return taken


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ('"multifixed" stagelr: [3, 2] stageiter: [1, 9]', [3, 3, 2, 2]),
        ('"fixed" warmup_iter: 2 warmup_start_lr: 0.5', [0.5, 0.75, 1, 1]),
        ('"fixed" rampup_interval: 2 rampup_lr: 0.2', [0.2, 0.4, 1, 1]),
        ('"poly" power: 1 max_iter: 4 min_lr: 0.2', [1, 0.8, 0.6, 0.4]),
        ('"step" stepsize: 1 gamma: 0.5 min_lr: 0.2', [1, 0.5, 0.25, 0.2]),
    ],
)
def test_rates(settings, rates, tmp_path, reference):
    assert steps_taken(tmp_path, f"base_lr: 1 lr_policy: {settings}", 4) == pytest.approx(rates)


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ('larc: true larc_eta: 0.1 larc_policy: "scale"', 0.5 * 0.1 * 3),
        ('larc: true larc_eta: 0.1 larc_policy: "clip"', 0.3),
        ("local_lr_auto: true local_gw_ratio: 0.1", 0.5 * 0.1 * 3),
    ],
)
def test_rates_that_follow_the_norms(settings, step, tmp_path, backend):
    taken = steps_taken(tmp_path, f'base_lr: 0.5 lr_policy: "fixed" {settings}', 1, start=3)
    assert taken == pytest.approx([step], rel=1e-5)


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_plateau_drops_the_rate_and_resumes(form, tmp_path, reference):
    """With a negative rate the loss only rises, so each window ends in a drop."""
    settings = 'base_lr: -1 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [2, 3] '
    settings += f'snapshot: 3 snapshot_prefix: "{tmp_path}/s" snapshot_format: {form}'
    taken = steps_taken(tmp_path, settings, 7)
    assert taken == [-1, -1, -0.5, -0.5, -0.5, -0.25, -0.25]
    solver = make_solver(tmp_path, LINEAR, settings)
    solver.restore(next(tmp_path.glob("s_iter_3.solverstate*")))
    solver.step(4)
    assert solver.net.params["w"][0].data[0] == -sum(taken)


def test_ti_prunes_and_keeps_the_zeros(tmp_path, reference):
    filters = 'convolution_param { num_output: 32 kernel_size: 3 weight_filler { type: "xavier" } }'
    text = inputs(x=(1, 32, 3, 3)) + layer("Convolution", "x", "y", f"{filters} loss_weight: 1")
    settings = 'base_lr: 1e-4 lr_policy: "fixed" sparse_mode: SPARSE_UPDATE sparsity_target: 0.1 '
    solver = make_solver(
        tmp_path, text, settings + "sparsity_start_factor: 0.125 sparsity_step_iter: 100"
    )
    solver.step(3)
    assert np.mean(solver.net.params["y"][0].data == 0) == pytest.approx(0.125, abs=0.01)

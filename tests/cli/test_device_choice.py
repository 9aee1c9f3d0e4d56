"""`--gpu` and `solver_mode`."""

import os

import pytest

from dragonlite.cli import device


def test_solver_mode_gpu_falls_back_and_says_so(project):
    project.write_solver(solver_mode="GPU")
    warning, choice, *_, last = project.train().splitlines()
    assert warning.startswith("W")
    assert "no GPU is available" in warning
    assert warning.endswith("running on the CPU")
    assert choice.endswith("] Use CPU.")
    assert last.endswith("] Optimization Done.")


def test_strict_mode_forbids_the_fallback(project):
    project.write_solver(solver_mode="GPU")
    log = project.train(status=1, DRAGONLITE_STRICT="1")
    assert log.startswith("DeviceError: solver.prototxt:11: no GPU is available")


@pytest.mark.parametrize(
    ("mode", "default", "choice"),
    [(None, "", "Use CPU."), ("CPU", "gpu", "Use CPU."), (None, "reference", "NumPy reference.")],
)
def test_only_a_written_solver_mode_counts(project, mode, default, choice):
    project.write_solver(solver_mode=mode)
    log = project.train("--gpu=", DRAGONLITE_STRICT="1", DRAGONLITE_DEVICE=default)
    assert log.splitlines()[0].endswith(choice)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("0", "no GPU is available"),
        ("all", "no GPU is available"),
        ("0,1", "no GPU is available"),
        ("first", "--gpu is 'first'"),
    ],
)
def test_a_demand_that_cannot_be_met(project, value, complaint):
    log = project.train("--gpu", value, status=1)
    assert log.startswith(f"DeviceError: {complaint}")
    assert "\n  fix: " in log


def test_only_training_uses_several_gpus(monkeypatch):
    monkeypatch.setattr(device, "gpu_count", lambda: 4)
    used = []
    monkeypatch.setattr(device, "require_gpu", used.append)
    monkeypatch.setattr(device, "_use_gpu", used.append)
    with pytest.warns(UserWarning, match="only training"):
        device.choose_device("2,1")
    assert used == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "flags"), [("GPU", []), ("CPU", ["-gpu", "0"])])
def test_training_on_a_gpu(project, mode, flags):
    project.write_solver(solver_mode=mode)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    log = project.train(*flags, CUDA_VISIBLE_DEVICES=visible, DRAGONLITE_STRICT="1").splitlines()
    assert log[0].endswith("] Using GPUs 0")
    assert log[-2].endswith("right = 1")

"""benchmarks/gpu.py: its timing, its verdicts, and its tests on a machine with few packages."""

import importlib
import json
import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOSSES = [2.0, 1.5, 1.0]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


def test_warming_up_is_not_timed(benchmark):
    race, now, taken = importlib.import_module("gpu_race"), 0.0, 0

    def train(steps):
        nonlocal now, taken
        now += 0.01 * steps + 30 * (taken == 0)
        taken += steps
        return taken

    result = race.measure(train, lambda: now)
    assert result.losses == list(range(1, race.CHECKED_STEPS + 1))
    assert result.seconds == pytest.approx(0.01)


@pytest.mark.parametrize(("seconds", "verdict"), [(3.1, "3.10 times"), (2.9, "3.0: MISSED")])
def test_the_target_is_against_the_faster_eager_layout(benchmark, capsys, seconds, verdict):
    times = {"dragonlite": 1, "torch-nchw": 9, "torch-nhwc": seconds, "torch-graphs": 0.5}
    results = {name: benchmark.Result(LOSSES, time) for name, time in times.items()}
    assert benchmark.report("lenet", results, "float32", judged=True)
    assert verdict in capsys.readouterr().out
    benchmark.report("lenet", results, "float32", judged=False)
    assert "target" not in capsys.readouterr().out


@pytest.mark.parametrize("theirs", [[2.0, 1.5, 1.1], [2.0, 1.5, float("nan")], "OUT OF TIME"])
def test_other_losses_or_none_fail_the_race(benchmark, theirs):
    other = theirs if isinstance(theirs, str) else benchmark.Result(theirs, 5)
    results = {"dragonlite": benchmark.Result(LOSSES, 1), "torch-nchw": other}
    assert not benchmark.report("lenet", results, "float32", judged=True)


def test_a_process_is_stopped_at_the_deadline(benchmark):
    sleeper = ["-c", "import time; time.sleep(60)"]
    assert benchmark.run_python(sleeper, time.monotonic() + 0.2)[0] is None


SAMPLE = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_strict(): assert os.environ["DRAGONLITE_STRICT"] == "1"
def test_optional(): raise ModuleNotFoundError(name="h5py")
def test_other(): {}
"""


@pytest.mark.parametrize("other", ["pass", "import a_misspelt_module"])
def test_only_a_missing_optional_package_is_forgiven(
    benchmark, other, tmp_path, monkeypatch, capsys
):
    (tmp_path / "test_sample.py").write_text(SAMPLE.format(other))
    (tmp_path / "test_whole.py").write_text("raise ModuleNotFoundError(name='hypothesis')")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/conftest.py").write_text("raise ModuleNotFoundError(name='typer')")
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert benchmark.run_tests([str(tmp_path)], time.monotonic() + 120) == (other == "pass")
    assert ("2 passed" if other == "pass" else "1 failed, 1 passed") in capsys.readouterr().out


def test_compiled_and_graphed_pytorch_is_a_target_too(benchmark, capsys):
    times = {"dragonlite": 1, "torch-nchw": 9, "torch-compile-graphs": 0.8}
    results = {name: benchmark.Result(LOSSES, time) for name, time in times.items()}
    benchmark.report("lenet", results, "bfloat16", judged=True)
    assert "0.80 times as fast as compiled and graphed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("race", "precision", "most"),
    [
        ("lstm", "default", 200),
        pytest.param("lstm", "float16", 200, marks=pytest.mark.slow),
        *(
            pytest.param("resnet50", precision, 420, marks=pytest.mark.slow)
            for precision in ("default", "tf32", "bfloat16", "float16")
        ),
    ],
)
def test_a_whole_step_takes_few_launches(benchmark, race, precision, most):
    command = [str(ROOT / "benchmarks/gpu_counts.py"), race, precision, "--untimed"]
    status, output = benchmark.run_python(command, time.monotonic() + 600)
    assert status == 0, output
    assert 100 < json.loads(output.splitlines()[-1])[0] < most

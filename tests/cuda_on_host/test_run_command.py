"""What `run` gives a command, and how it ends."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

if not os.environ.get("CUDA_ON_HOST"):
    pytest.skip("needs tests/cuda_on_host/run", allow_module_level=True)

from simulated_gpu import cache

RUN = Path(__file__).resolve().with_name("run")

# It neither waits for the kernel nor fails.
FAULTY_PROGRAM = """
import cupy
x = cupy.zeros(3, "f4")
cupy.RawKernel('extern "C" __global__ void k(float* x) { x[3] = 1; }', "k")((1,), (1,), (x,))
"""


def run(*command, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, RUN, *command],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def test_exit_status_is_the_commands():
    assert run("true").returncode == 0
    assert run("sh", "-c", "exit 7").returncode == 7
    assert run("sh", "-c", "kill -TERM $$").returncode == 143


def test_unknown_command_is_reported():
    result = run("no-such-command")
    assert result.returncode == 127
    assert "cannot run no-such-command" in result.stderr


def test_fault_in_a_child_process_fails_the_run():
    result = run("sh", "-c", 'python3 -c "$0"; exit 0', FAULTY_PROGRAM)
    assert result.returncode == 1
    assert "kernel k: out-of-bounds 4-byte write at byte 12 of argument 0" in result.stderr


def test_project_is_importable_strict_and_free_of_cupy(tmp_path):
    code = """
import importlib.util, os, sys, dragonlite, numpy
assert importlib.util.find_spec("cupy") and "cupy" not in sys.modules
print(os.environ["DRAGONLITE_STRICT"], dragonlite.__file__, numpy.__file__, sep="\\n")
"""
    result = run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH="", DRAGONLITE_STRICT="0")
    package = RUN.parents[2] / "dragonlite" / "__init__.py"
    assert result.stdout.splitlines() == ["1", str(package), np.__file__], result.stderr


@pytest.mark.parametrize("first", ["cupy", "cupyx", "cupy_backends.cuda.api.runtime"])
def test_any_part_of_cupy_may_be_imported_first(first):
    result = run(sys.executable, "-c", f"import {first}, cupy; print(cupy.zeros(1).get())")
    assert (result.stdout, result.stderr) == ("[0.]\n", "")


def test_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 42")
    code = "import sitecustomize, cupy; print(sitecustomize.MARK, cupy.cuda.is_available())"
    assert run(sys.executable, "-c", code, PYTHONPATH=str(tmp_path)).stdout == "42 True\n"


def test_missing_compiler_is_explained(tmp_path):
    result = run(sys.executable, "-c", "", PATH=str(tmp_path))
    assert result.returncode == 2
    assert "g++ is not on PATH" in result.stderr


def test_interrupted_install_starts_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_ON_HOST_CACHE", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        cache.folder("package", interrupted)
    folder = cache.folder("package", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.glob("[!.]*")] == ["whole"]


def test_concurrent_first_uses_install_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_ON_HOST_CACHE", str(tmp_path))
    installs = []

    def install(folder):
        time.sleep(0.1)
        installs.append(folder)

    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cache.folder("package", install), range(4)))
    assert installs == list(folders)

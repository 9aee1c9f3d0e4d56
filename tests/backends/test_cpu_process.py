"""The CPU back end and its process: the disk cache, forks and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cpu.machine import thread_count
from dragonlite.errors import DeviceError
from tests.support.graphs import MACHINES, Graph, assert_close, cpu_backend, leaf, normal

SCRIPT = """
import os, signal, sys, threading
import numpy as np
import dragonlite as dg

x = dg.Tensor("x")
double = dg.function(x, x * 2)

def works():
    return (double(np.ones(200_000)) == 2).all()

assert works()
"""


def run_script(more="", **variables):
    root = Path(dg.__file__).parent.parent
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", SCRIPT + more]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


def identities(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def test_the_cache_serves_later_processes_and_heals(tmp_path):
    run_script(DRAGONLITE_CACHE_DIR=tmp_path)
    first = identities(tmp_path)
    assert len(first) >= 2  # the kernel and the pool
    run_script(DRAGONLITE_CACHE_DIR=tmp_path)
    assert identities(tmp_path) == first

    good = {path: path.read_bytes() for path in first}
    for number, (path, code) in enumerate(good.items()):
        path.write_bytes(code[: len(code) // 2] if number % 2 else code[:40] + code[:39:-1])
    run_script(DRAGONLITE_CACHE_DIR=tmp_path)
    assert {path: path.read_bytes() for path in first} == good


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    run_script(DRAGONLITE_CACHE_DIR=tmp_path / "file" / "cache")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_its_own_workers():
    more = """
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if works() and threading.active_count() == 3 else 1)
assert works() and os.waitpid(child, 0)[1] == 0
"""
    run_script(more, DRAGONLITE_NUM_THREADS=3)


def test_running_on_the_cpu_imports_no_cupy():
    run_script("assert 'cupy' not in sys.modules")


def test_threads_share_one_program_and_one_pool(rng):
    x, w = leaf(None, 64), leaf(64, 64)
    graph, weights = Graph([x, w], [x @ w @ w]), normal(rng, 64, 64)
    batches = [normal(rng, 200 + number % 3, 64) for number in range(40)]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda a: graph(cpu_backend(MACHINES[2]), a, weights)[0], batches)
    for batch, result in zip(batches, results, strict=True):
        assert_close(result, batch @ weights @ weights)


def test_the_callers_arithmetic_keeps_its_denormals():
    x = leaf(3)
    Graph([x], [x + 1])(cpu_backend(MACHINES[0]), np.ones(3, np.float32))
    assert (np.float32(2e-38) / np.float32(100)).view(np.int32) != 0


@pytest.mark.parametrize("text", ["0", "two", "-1"])
def test_a_bad_thread_count_is_explained(text, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_NUM_THREADS", text)
    with pytest.raises(DeviceError, match="DRAGONLITE_NUM_THREADS"):
        thread_count()

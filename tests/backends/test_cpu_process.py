"""The CPU back end and its process: the disk cache, forks and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cpu.run.threads import thread_count, usable_cores
from dragonlite.errors import DeviceError
from tests.support.graphs import MACHINES, Graph, assert_close, cpu_backend, leaf, normal
from tests.support.nets import SGD, make_solver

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


def test_running_on_the_cpu_loads_nothing_of_the_cuda_back_end(tmp_path):
    make_solver(tmp_path, settings=f"{SGD} max_iter: 2 solver_mode: CPU")
    run_script(f"""
import dragonlite.caffe as caffe, dragonlite.dnn, dragonlite.train
from dragonlite.cli import main

solver = {str(tmp_path / "solver.prototxt")!r}
caffe.get_solver(solver).step(1)
sys.argv[1:] = ["train", "--solver", solver]
try:
    main()
except SystemExit as exit:
    assert not exit.code
loaded = [name for name in sys.modules if name.startswith(("cupy", "dragonlite.backends.cuda"))]
assert not loaded, loaded
""")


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


def test_the_thread_count_may_change_between_calls():
    more = """
for count in (5, 1, None):
    dg.set_num_threads(count)
    assert works() and dg.get_num_threads() == (count or 2)
assert threading.active_count() == 1 + 1 + 4
"""
    run_script(more, DRAGONLITE_NUM_THREADS=2)
    with pytest.raises(dg.Error, match="from 1 to"):
        dg.set_num_threads(0)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000\n"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200\n", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_a_containers_quota_limits_the_threads(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    paths = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{x}": y for x, y in files.items()}
    for path, text in paths.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_idle_workers_go_to_sleep():
    more = """
import time
def used():
    return time.process_time() - time.thread_time()
while (before := used(), time.sleep(0.2), used() - before)[2] > 0.002:
    pass
"""
    run_script(more, DRAGONLITE_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_a_loop_and_leaves_the_pool_working():
    more = """
signal.signal(signal.SIGINT, signal.default_int_handler)
for turn in range(20):
    try:
        threading.Timer(turn / 2000, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            assert works()
    except KeyboardInterrupt:
        assert works()
"""
    run_script(more, DRAGONLITE_NUM_THREADS=3)

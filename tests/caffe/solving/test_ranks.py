"""Training under mpiexec, on this machine."""

import importlib.util
import os
import re
import shutil

import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.runtime.mpi import share_of_cores
from tests.support import runs
from tests.support.nets import SGD, conv, layer, weights

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and shutil.which(runs.mpiexec(2)[0])),
    reason="needs mpi4py and mpich",
)

SABOTEUR = """
import os, signal
import dragonlite.caffe as caffe

class Saboteur(caffe.Layer):
    def setup(self, bottom, top):
        self.passes = 0

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.passes += 1
        if caffe.solver_rank() == 1 and self.passes == 7:
            if os.environ["FAULT"] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ["FAULT"] == "raise":
                raise ValueError("the cable came out")
"""

SCRIPT = """
import numpy as np
import dragonlite as dg
import dragonlite.caffe as caffe

updater = dg.updaters.SGD(0.1, momentum=0.9, parallel=True)
rank, size = updater.ranks.rank, updater.ranks.size
points = np.random.default_rng(0).normal(size=(20, 8, 3)).astype(np.float32)
x, w = dg.Tensor("x", shape=(8 // size, 3)), dg.shared(np.full(3, rank + 1, np.float32))
loss = dg.ops.mean((x * w - 1) ** 2)
updater.append((w, dg.grad(loss, w)))
train = dg.function([x], loss, updater=updater)
for batch in points:
    train(batch[rank::size])

solver = caffe.get_solver("solver.prototxt")
solver.net.params["scores"][0].data[...] += rank
nccl = caffe.NCCL(solver)
nccl.bcast()
solver.add_callback(nccl)
solver.step(20)
np.savez(f"rank_{rank}", scripted=w.get_value(), solved=solver.net.params["scores"][0].data)
"""


CORES_AND_BUCKETS = """
import numpy as np
from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.core.storage import Storage
from dragonlite.runtime.mpi import world
from dragonlite.runtime.ranks import BUCKET_BYTES

ranks, full = world(), BUCKET_BYTES // 4
# Two and a bit buckets, one exactly, small ones that overflow one together, and another type.
sizes = [3, 2 * full + 5, full, 0, *[full // 3 + 1] * 4]
arrays = [np.arange(n, dtype="f4") + n for n in sizes] + [np.arange(7.0)]
averaged, copied = ([Storage.of(x * (1 + 2 * ranks.rank)) for x in arrays] for _ in range(2))
ranks.average(averaged, None)
ranks.broadcast(copied)
errors = [np.abs(a.read() - 2 * x).sum() + np.abs(c.read() - x).sum()
          for x, a, c in zip(arrays, averaged, copied)]
np.savez(f"rank_{ranks.rank}", errors=errors, threads=thread_count())
"""


def write_plain_run(folder, batch_size):
    """Nothing in it is random, or depends on the other samples of a batch."""
    folder.mkdir()
    runs.write_data(folder)
    net = ""
    for phase, size in (("TRAIN", batch_size), ("TEST", 2)):
        settings = f'data_param {{ source: "lmdb" backend: LMDB batch_size: {size} }} '
        settings += f"transform_param {{ scale: 0.004 }} include {{ phase: {phase} }}"
        net += layer("Data", "", "images label", settings)
    net += conv("images", "data", 2, 3) + runs.classifier("TanH")
    (folder / "net.prototxt").write_text(net)
    (folder / "solver.prototxt").write_text(
        f'net: "net.prototxt" {SGD} random_seed: 1 clip_gradients: 0.5 display: 5 max_iter: 20 '
        'test_iter: 3 test_interval: 5 snapshot_prefix: "run"'
    )
    return folder


def numbers(log, pattern):
    return [float(number) for number in re.findall(pattern, log)]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, runs.DEVICE)])
def test_ranks_match_one_process_with_the_whole_batch(tmp_path, monkeypatch, ranks, device):
    shared = write_plain_run(tmp_path / "shared", 8 // ranks)
    log = runs.finish(runs.start_training(shared, ranks=ranks, DRAGONLITE_DEVICE=device))
    monkeypatch.chdir(write_plain_run(tmp_path / "whole", 8))
    alone = caffe.get_solver("solver.prototxt")
    losses, scores = [], []
    alone.progress.displayed = lambda iteration, timing, loss, outputs, rate: losses.append(loss)
    alone.progress.tested = lambda iteration, net, outputs: scores.append(outputs[0].value)
    initial = weights(alone.net)
    alone.solve()
    expected = weights(alone.net)
    assert np.abs(expected - initial).max() > 0.01

    alone.net.copy_from(shared / "run_iter_20.caffemodel")
    np.testing.assert_allclose(weights(alone.net), expected, rtol=0, atol=1e-5)
    # The log has six digits, and each line once.
    np.testing.assert_allclose(numbers(log, r"iters\), loss = (\S+)"), losses, rtol=2e-5)
    np.testing.assert_allclose(numbers(log, r"Test net output #0: loss = (\S+)"), scores, rtol=2e-5)


def test_a_killed_rank_and_one_that_raises_end_the_job_and_it_resumes(tmp_path):
    broken, straight = tmp_path / "broken", tmp_path / "straight"
    settings = 'python_param { module: "saboteur" layer: "Saboteur" } include { phase: TRAIN }'
    for folder in (broken, straight):
        runs.write_run(folder, max_iter=15, snapshot=4)
        (folder / "saboteur.py").write_text(SABOTEUR)
        with (folder / "net.prototxt").open("a") as net:
            net.write(layer("Python", "labels", "", settings, "saboteur"))

    def train(folder, fault=""):
        process = runs.start_training(folder, "--resume", ranks=2, FAULT=fault)
        return runs.finish(process, succeeds=not fault)

    train(broken, "kill")
    log = train(broken, "raise")
    assert "Resuming from run_iter_4.solverstate" in log
    # Both ranks raise, and whichever is first ends the job.
    assert re.search(r"(?si)rank 1 (of 2 )?failed.*the cable came out", log), log
    # Rank 0 may have saved the last whole iteration by itself, without the other rank's state.
    for rescued in broken.glob("run_iter_10.*"):
        rescued.unlink()
    log = train(broken)
    assert "Resuming from run_iter_8.solverstate" in log
    assert set() < runs.results(log) < runs.results(train(straight))
    assert runs.snapshot_files(broken) == runs.snapshot_files(straight) != {}


def test_scripts_match_one_process(tmp_path):
    """An updater and pycaffe's calls. The ranks begin with different weights."""
    for ranks in (1, 2):
        folder = write_plain_run(tmp_path / str(ranks), 8 // ranks)
        runs.finish(runs.start(folder, "-c", SCRIPT, ranks=ranks))
    alone, first, second = (
        dict(np.load(tmp_path / name)) for name in ("1/rank_0.npz", "2/rank_0.npz", "2/rank_1.npz")
    )
    for name in ("scripted", "solved"):
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], alone[name], rtol=0, atol=1e-5)


def test_ranks_share_the_cores_and_gradients_span_buckets(tmp_path):
    runs.finish(runs.start(tmp_path, "-c", CORES_AND_BUCKETS, ranks=2, DRAGONLITE_NUM_THREADS=""))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for rank in range(2):
        with np.load(tmp_path / f"rank_{rank}.npz") as result:
            assert result["errors"].tolist() == [0] * 9
            assert result["threads"] == max(cores // 2, 1)


@pytest.mark.parametrize(
    ("neighbours", "threads"),
    [
        ([range(8)] * 3, 2),
        ([range(2)] * 4, 1),
        ([range(4), range(4, 8)], 4),
        ([range(4), range(4), range(4, 8), range(4, 8)], 2),
    ],
)
def test_only_ranks_on_the_same_cores_divide_them(neighbours, threads):
    assert share_of_cores(neighbours[0], neighbours) == threads


@pytest.mark.usefixtures("reference")
def test_resuming_with_another_number_of_ranks(tmp_path, monkeypatch):
    """One rank, two, then one again. The whole batch stays 8, so the run is the unbroken one."""
    monkeypatch.chdir(write_plain_run(tmp_path / "whole", 8))
    unbroken = caffe.get_solver("solver.prototxt")
    unbroken.step(7)
    unbroken.snapshot()
    unbroken.step(19)

    shared = write_plain_run(tmp_path / "shared", 4)
    for name in runs.snapshot_files(tmp_path / "whole"):
        shutil.copy(name, shared)
    log = runs.finish(runs.start_training(shared, "--resume", ranks=2))
    assert "Resuming from run_iter_7.solverstate" in log

    resumed = caffe.get_solver("solver.prototxt")
    resumed.restore(shared / "run_iter_20.solverstate")
    resumed.step(6)
    np.testing.assert_allclose(weights(resumed.net), weights(unbroken.net), rtol=0, atol=1e-5)

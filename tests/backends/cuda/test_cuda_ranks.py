"""One rank's steps on a GPU, with a stand-in for NCCL that plays a second rank."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cuda import nccl
from dragonlite.core.storage import Storage
from dragonlite.errors import BadIndexError, FileError
from dragonlite.runtime.ranks import DeviceRanks
from tests.backends.cuda.test_cuda_training import (
    STEPS,
    bad_label,
    convnet_solver,
    state_of,
)

pytestmark = pytest.mark.gpu


class Peer:
    """NCCL with a rank that has the same gradients, and no error unless it is told to."""

    def __init__(self):
        from simulated_gpu import cuda_api, libraries

        self._api, self._array = cuda_api, libraries.device_array
        #: For each call: the operation, and how many graphs had been launched before it.
        self.calls = []
        #: The bytes of each mean, as its stream found them.
        self.averaged = []
        #: The number of the exchange of error words from which its own is set.
        self.fails_from = None
        self.check_async_error = lambda: None

    def allReduce(self, source, target, count, dtype, operation, stream):
        self.calls.append((operation, self._api.calls["launch_graph"]))
        words = sum(name == "max" for name, _ in self.calls)
        fails = operation == "max" and self.fails_from is not None and words > self.fails_from

        def work():
            values = self._array("NCCL's buffer", target, dtype, (count,), (1,))
            if operation == "mean":
                self.averaged.append(values.copy())
            if fails:
                values[:] = 1

        self._api.enqueue(stream, work)


@pytest.fixture
def peer(calls, monkeypatch):
    found = Peer()
    names = {f"NCCL_{x.upper()}": np.dtype(x) for x in ("float32", "float64", "int64", "uint8")}
    library = SimpleNamespace(
        **names,
        NCCL_SUM="sum",
        NCCL_AVG="mean",
        NCCL_MAX="max",
        NcclError=RuntimeError,
        NcclCommunicator=lambda *_: found,
        groupStart=Mock(),
        groupEnd=Mock(),
    )
    monkeypatch.setattr(nccl, "_library", lambda: library)
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 64)
    return found


def joined(solver, cuda, monkeypatch):
    monkeypatch.setattr(cuda.gpu, "watchers", [])
    solver._updater.ranks = DeviceRanks(b"", 0, 2, cuda)
    solver._synchronized = True
    return solver


def test_sums_overlap_the_backward_pass_and_the_host_does_not_wait(
    peer, cuda, tmp_path, monkeypatch
):
    alone = convnet_solver(tmp_path)
    alone.step(STEPS)
    solver = joined(convnet_solver(tmp_path), cuda, monkeypatch)
    solver.step(STEPS - 8)
    peer.calls.clear()
    solver.step(8)
    np.testing.assert_array_equal(state_of(solver), state_of(alone))
    # Only a sum makes the host wait. These are the votes at the start of the call.
    assert [name for name, _ in peer.calls].count("sum") <= 2
    means = [launched for name, launched in peer.calls if name == "mean"]
    assert len(means) == 8 * 4
    assert means[-4] < means[-1]  # kernels were launched between one step's sums


def test_a_sum_finds_the_finished_gradient(peer, cuda, tmp_path, monkeypatch):
    def gradients(graphs):
        dg.gpu.configure(graphs=graphs)
        solver = joined(convnet_solver(tmp_path), cuda, monkeypatch)
        if not graphs:  # so that it waits for the whole pass
            solver.add_callback(lambda: None, lambda: None)
        peer.averaged.clear()
        solver.step(8)
        return np.concatenate(peer.averaged)

    np.testing.assert_allclose(gradients(True), gradients(False), atol=1e-6)


def test_after_ctrl_c_later_work_still_waits_for_the_sums(peer, cuda, monkeypatch):
    monkeypatch.setattr(cuda.gpu, "watchers", [])
    communicator, flag = cuda.join(b"", 0, 2), Storage((), bool)
    peer.fails_from, nccl._library().groupEnd.side_effect = 0, KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        communicator.any(flag)
    assert flag.read()


def test_another_ranks_failure_stops_this_one_at_the_same_step(peer, cuda, tmp_path, monkeypatch):
    sound = convnet_solver(tmp_path)
    sound.step(6)
    solver, peer.fails_from = joined(convnet_solver(tmp_path), cuda, monkeypatch), 5
    ranks, agree = solver.ranks, solver.ranks.all_agree
    monkeypatch.setattr(ranks, "all_agree", lambda mine: agree(mine) and solver.iter < 6)
    monkeypatch.setattr(ranks, "gather", lambda mine: [mine, b"BadIndexError label 7"])
    with pytest.raises(BadIndexError, match="rank 1 failed: label 7"):
        solver.step(STEPS)
    assert solver.iter == 6
    np.testing.assert_array_equal(state_of(solver), state_of(sound))


@pytest.mark.parametrize("on_host", [False, True])
def test_its_own_failure_leaves_no_rank_waiting(on_host, peer, cuda, tmp_path, monkeypatch):
    sound = convnet_solver(tmp_path)
    sound.step(9)
    solver = joined(convnet_solver(tmp_path, None if on_host else bad_label), cuda, monkeypatch)
    engine = solver._parts.engine
    run = engine.forward_backward

    def failing(*arguments):
        if solver.iter == 9:
            raise FileError("the disk is gone")
        run(*arguments)

    if on_host:
        monkeypatch.setattr(engine, "forward_backward", failing)
    with pytest.raises(FileError if on_host else BadIndexError):
        solver.step(STEPS)
    assert solver.iter == 9
    np.testing.assert_array_equal(state_of(solver), state_of(sound))
    # The peer ran two steps ahead of the failure, as this rank did.
    assert [name for name, _ in peer.calls].count("mean") == 12 * 4

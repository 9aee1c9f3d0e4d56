"""Contexts, memory and peers: what the GPU's back end takes, gives back and waits for."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cuda import gpu as gpu_module
from dragonlite.backends.cuda import nccl
from dragonlite.backends.cuda.driver import on_device
from dragonlite.backends.cuda.libraries import choice
from dragonlite.errors import DeviceError
from tests.support.nets import inputs, layer, make_net


@pytest.mark.parametrize(("context", "chosen"), [(0, [3]), (0xC0FFEE, [3, 0])])
def test_a_gpu_that_nobody_uses_is_never_set(context, chosen):
    cupy = Mock(
        **{
            "cuda.runtime.getDevice.return_value": 0,
            "cuda.driver.ctxGetCurrent.return_value": context,
        }
    )
    with on_device(cupy, 3):
        pass
    assert [call.args[0] for call in cupy.cuda.runtime.setDevice.call_args_list] == chosen


@pytest.mark.gpu
def test_a_compilers_error_and_a_fork_are_explained(cuda, monkeypatch):
    assert callable(cuda.gpu.cupy.cuda.driver.ctxGetCurrent)
    with pytest.raises(DeviceError, match="do not compile"):
        cuda.gpu.load(['extern "C" __global__ void KERNEL() { nonsense; }'])
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(DeviceError, match="spawn"):
            cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("error", "told"), [(RuntimeError("remote error"), "NCCL failed"), (None, "have not answered")]
)
def test_a_dead_peer_ends_the_wait(error, told, cuda, monkeypatch):
    peer = Mock(**{"check_async_error.side_effect": error})
    library = SimpleNamespace(NcclError=RuntimeError, NcclCommunicator=lambda *_: peer)
    monkeypatch.setattr(nccl, "_library", lambda: library)
    monkeypatch.setattr(nccl, "PATIENCE_SECONDS", 0.01)
    communicator = cuda.join(b"", 0, 2)
    with pytest.raises(DeviceError, match=told):
        cuda.gpu.wait_for(SimpleNamespace(done=False))
    assert (peer.abort.call_count, cuda.gpu.watchers) == (1, [])
    with pytest.raises(DeviceError, match=told):
        communicator.add_up([])


@pytest.mark.gpu
def test_rings_and_trials_give_their_memory_back(cuda, monkeypatch):
    monkeypatch.setattr(gpu_module, "_MOST_PINNED_BYTES", 0)
    monkeypatch.setattr(choice, "WORTH_RELEASING", 0)
    with cuda.gpu.ahead():
        first = cuda.gpu.ring(1 << 13)
        cuda.gpu.ring(3 << 12)
        assert cuda.gpu.ring(1 << 13) is not first
    x, pool = dg.Tensor("x"), cuda.gpu.cupy.get_default_memory_pool()
    monkeypatch.setattr(cuda, "libraries", choice.Libraries(cuda.gpu))
    with cuda.gpu.ahead():
        cuda.libraries.cublas(dg.gpu.configure())  # its workspace stays, and is no trial's
    before = pool.total_bytes()
    released = Mock(wraps=cuda.gpu.release_unused)
    monkeypatch.setattr(cuda.gpu, "release_unused", released)
    dg.function(x, (x @ x.T).sum())(np.ones((1031, 3), np.float32))
    assert released.called
    assert pool.total_bytes() - before < 1.5 * 4 * 1031**2  # the arena, but not the trial's result


@pytest.mark.gpu
def test_an_output_that_a_user_holds_is_not_uploaded(cuda, monkeypatch, tmp_path):
    net = make_net(tmp_path, inputs(x=(4, 64)) + layer("ReLU", "x", "y"))
    net.blobs["x"].data[...] = 2
    held = net.forward()["y"]
    upload, sent = gpu_module.GpuBuffer.upload, []
    monkeypatch.setattr(gpu_module.GpuBuffer, "upload", lambda *both: sent.append(upload(*both)))
    held[...] = 7
    net.forward()
    assert (len(sent), held.max()) == (0, 2)

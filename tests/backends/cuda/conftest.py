import dataclasses
import os

import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for


@pytest.fixture
def cuda():
    """Runs the test on the GPU, and then puts its settings back."""
    settings = dg.gpu.configure()
    caffe.set_mode_gpu()
    with dg.device_scope("gpu"):
        yield backend_for(Device("gpu"))
    caffe.set_mode_cpu()
    dg.gpu.configure(**dataclasses.asdict(settings))


@pytest.fixture
def calls(cuda):
    """How often each function of CUDA has been called."""
    if not os.environ.get("CUDA_ON_HOST"):
        pytest.skip("only the simulated GPU counts calls")
    from simulated_gpu import cuda_api

    return cuda_api.calls

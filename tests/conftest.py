"""Gives every test a workspace, a seed and a kernel cache of its own, and chooses devices."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cuda.driver import require_gpu
from dragonlite.errors import DeviceError
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for

pytest.register_assert_rewrite("tests.support")

with suppress(ModuleNotFoundError):  # benchmarks/gpu.py does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("repeatable")

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_configure(config):
    os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112
    os.environ.pop("DRAGONLITE_DEVICE", None)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder
        folder = os.environ["DRAGONLITE_CACHE_DIR"] = tempfile.mkdtemp(prefix="dragonlite-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _gpu_or_skip(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        try:
            require_gpu(0)
        except DeviceError as error:
            pytest.skip(error.message)
        monkeypatch.setenv("DRAGONLITE_STRICT", "1")


@pytest.fixture(autouse=True)
def workspace():
    dg.set_random_seed(0)
    with dg.Workspace().as_default() as fresh:
        yield fresh


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def python_layers(monkeypatch):
    """A net with a Python layer makes `import caffe` ours. This leaves it as it was found."""
    before = set(sys.modules)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in set(sys.modules) - before:
        if name.partition(".")[0] == "caffe":
            del sys.modules[name]


def _inside(kind):
    with dg.device_scope(kind):
        yield backend_for(Device(kind))


@pytest.fixture(params=["reference", "cpu", GPU])
def backend(request):
    """Runs the test in each device's scope."""
    yield from _inside(request.param)


@pytest.fixture(params=["cpu", GPU])
def compiled(request):
    """Runs the test in the scope of each device that compiles."""
    yield from _inside(request.param)


@pytest.fixture
def reference():
    yield from _inside("reference")

"""What is said when there is no usable GPU, or a setting is wrong."""

from types import SimpleNamespace

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cuda import driver, settings
from dragonlite.backends.cuda.libraries import loading
from dragonlite.cli import gpu_check
from dragonlite.errors import ArgumentError, DeviceError, LimitError


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


def failing_cupy(version="14.2.0", status=35, driver_version=0):
    def count():
        raise CudaError(status)

    runtime = SimpleNamespace(
        CUDARuntimeError=CudaError, getDeviceCount=count, driverGetVersion=lambda: driver_version
    )
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("cupy", "reason", "remedy"),
    [
        (failing_cupy(), "driver is not installed", "nvidia-smi"),
        (failing_cupy(driver_version=12040), "for CUDA 12.4, which is too old", "[cuda12]"),
        (failing_cupy(version="13.6.0"), "CuPy 13.6.0 is older than 14", "uninstall"),
        (failing_cupy(status=100), "status 100", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_reason_for_no_gpu_has_its_remedy(cupy, reason, remedy):
    count, found, fix = driver.diagnose(cupy)
    assert (count, reason in found, remedy in fix) == (0, True, True)


def test_a_gpu_that_nvrtc_cannot_serve_is_refused():
    def cupy(version):
        return SimpleNamespace(cuda=SimpleNamespace(nvrtc=SimpleNamespace(getVersion=version)))

    def missing():
        raise RuntimeError("libnvrtc.so.13 is not found")

    driver.require_compiler(cupy(lambda: (12, 9)), (7, 0))
    with pytest.raises(DeviceError, match=r"capability 7\.0(.|\n)*cuda12"):
        driver.require_compiler(cupy(lambda: (13, 0)), (7, 0))
    with pytest.raises(DeviceError, match=r"NVRTC cannot be loaded(.|\n)*pip install"):
        driver.require_compiler(cupy(missing), (9, 0))


def test_settings_start_from_the_environment_and_are_checked(monkeypatch):
    monkeypatch.setattr(settings, "_chosen", None)
    monkeypatch.setenv("DRAGONLITE_GPU_DETERMINISTIC", "yes")
    with pytest.raises(ArgumentError, match="DRAGONLITE_GPU_DETERMINISTIC is 'yes'"):
        dg.gpu.configure()
    monkeypatch.setenv("DRAGONLITE_GPU_DETERMINISTIC", "1")
    chosen = dg.gpu.configure(precision="tf32")
    assert (chosen.precision, chosen.deterministic) == ("tf32", True)
    for wrong, words in [
        ({"precision": "half"}, "precision is 'half'"),
        ({"graphs": "off"}, "True or False"),
        ({"presicion": "tf32"}, "did you mean 'precision'"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            dg.gpu.configure(**wrong)
    assert dg.gpu.configure() is chosen


@pytest.mark.gpu
def test_a_library_that_lacks_a_function_is_not_used(cuda):
    with pytest.raises(loading.LibraryError, match="cublasOfTheFuture"):
        loading.load("cublas", {"cublasOfTheFuture": (None, [])})


@pytest.mark.gpu
def test_the_gpu_works_on_after_running_out_of_memory(cuda):
    x = dg.Tensor(shape=(None, 1))
    run = dg.function([x], ((x @ x.T) @ x).sum())
    with pytest.raises(LimitError, match=r"out of memory(.|\n)*smaller batch"):
        run(np.ones((1 << 19, 1)))
    assert run(np.ones((3, 1))) == 9


@pytest.mark.gpu
def test_the_self_test_fails_on_a_wrong_answer(cuda, monkeypatch):
    answers, shown = iter([1.0, 1.0, 1.1, 1.0]), {}
    cases = dict.fromkeys(["right", "wrong"], lambda: [np.array(next(answers))])
    monkeypatch.setattr(gpu_check, "_KERNELS", cases)
    monkeypatch.setattr(gpu_check, "_LIBRARIES", {})
    with pytest.raises(DeviceError, match="fails 1 of 2 checks"):
        gpu_check.check_gpu(0, shown.__setitem__)
    assert (shown["right"], shown["wrong"][:6]) == ("ok", "FAILED")

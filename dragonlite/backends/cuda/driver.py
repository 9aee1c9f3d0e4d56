"""Whether there is a GPU to use, and if not, why and what to do about it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dragonlite.errors import DeviceError

INSTALL = (
    'run pip install ".[cuda13]" in the DragonLite checkout '
    "(or [cuda12], for an older driver or GPU)"
)
_REPLACE = f"uninstall every cupy package that pip list shows, and {INSTALL}"

_LEAST_CUPY = 14
_INSUFFICIENT_DRIVER = 35  # cudaErrorInsufficientDriver, which also means that there is none
# CUDA 13 compiles for nothing older than Turing.
_TURING = (7, 5)


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def diagnose(cupy: Any) -> tuple[int, str, str]:
    """The number of GPUs, and if there are none, the reason and the remedy."""
    version = getattr(cupy, "__version__", "0")
    if int(version.partition(".")[0]) < _LEAST_CUPY:
        return 0, f"CuPy {version} is older than {_LEAST_CUPY}", _REPLACE
    runtime = cupy.cuda.runtime
    look = "check the GPU with nvidia-smi, and CUDA_VISIBLE_DEVICES"
    try:
        return runtime.getDeviceCount(), "CUDA sees no device", look
    except runtime.CUDARuntimeError as error:
        if error.status != _INSUFFICIENT_DRIVER:
            return 0, f"CUDA does not start ({error})", look
    if driver := runtime.driverGetVersion():
        reason = f"the driver is for CUDA {_release(driver)}, which is too old for this CuPy"
        return 0, reason, f"update the driver; or {_REPLACE}"
    remedy = "install it, so that nvidia-smi works; start a container with --gpus all"
    return 0, "NVIDIA's driver is not installed", remedy


@functools.cache
def _probe() -> tuple[int, str, str]:
    try:
        import cupy
    except ImportError as error:
        reason = " ".join(str(error).split())
        return 0, f"CuPy cannot be imported ({reason})", INSTALL if error.name else _REPLACE
    return diagnose(cupy)


def gpu_count() -> int:
    return _probe()[0]


def require_gpu(index: int) -> None:
    count, reason, remedy = _probe()
    if count == 0:
        raise DeviceError(f"no GPU is available: {reason}", fix=remedy)
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU {index}", fix=f"choose one from 0 to {count - 1}")


@contextmanager
def on_device(cupy: Any, index: int) -> Iterator[None]:
    """Make a GPU current. The earlier one comes back only if this thread has used it.

    CuPy's own `with Device` always sets it again, which opens a context there.
    """
    runtime = cupy.cuda.runtime
    earlier = runtime.getDevice()
    returns = earlier != index and cupy.cuda.driver.ctxGetCurrent()
    runtime.setDevice(index)
    try:
        yield
    finally:
        if returns:
            runtime.setDevice(earlier)


def require_compiler(cupy: Any, capability: tuple[int, int]) -> None:
    try:
        major, _ = cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC cannot be loaded: {reason}", fix=INSTALL) from None
    if major >= 13 and capability < _TURING:
        raise DeviceError(
            f"CUDA {major} cannot compile for compute capability {capability[0]}.{capability[1]}",
            fix=(
                'uninstall cupy-cuda13x, and run pip install ".[cuda12]" in the DragonLite checkout'
            ),
        )

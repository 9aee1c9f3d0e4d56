"""Which back end serves which device. Each is imported when a process first asks for it."""

from __future__ import annotations

import functools
from numbers import Integral
from typing import Any

from dragonlite.backends.base import Accelerator, Backend
from dragonlite.backends.cpu.run.threads import MOST_THREADS, choose_thread_count, thread_count
from dragonlite.base.lazy import resolved
from dragonlite.errors import ArgumentError, DeviceError, fall_back
from dragonlite.graph.scopes import Device

CPU = Device("cpu")

_BACKENDS = {
    "reference": "reference:ReferenceBackend",
    "cpu": "cpu.backend:CpuBackend",
    "gpu": "cuda.backend:CudaBackend",
}


def from_backend(name: str) -> Any:
    """Import something from `dragonlite.backends`, given as "module:member"."""
    return resolved(f"dragonlite.backends.{name}")


@functools.cache
def backend_for(device: Device) -> Backend:
    return _backend(device, thread_count() if device.kind == "cpu" else 0)


@functools.cache
def _backend(device: Device, threads: int) -> Backend:
    """The back end of a device. Plans are tiled for a thread count, so each count has its own."""
    create = from_backend(_BACKENDS[device.kind])
    backend: Backend = create(device.index) if device.kind == "gpu" else create()
    return backend


def gpu_numbered(index: int) -> Accelerator:
    backend = backend_for(Device("gpu", index))
    assert isinstance(backend, Accelerator)
    return backend


def gpu_count() -> int:
    return int(from_backend("cuda.driver:gpu_count")())


def require_gpu(index: int) -> None:
    """Raise a `DeviceError` that says why, unless this GPU can be used."""
    from_backend("cuda.driver:require_gpu")(index)


def set_num_threads(count: int | None) -> None:
    """Set the CPU's threads for all later work. None goes back to the default."""
    if count is not None and not (isinstance(count, Integral) and 1 <= count <= MOST_THREADS):
        fix = f"give a whole number from 1 to {MOST_THREADS}"
        raise ArgumentError(f"the number of threads is {count!r}", fix=fix)
    choose_thread_count(count and int(count))
    backend_for.cache_clear()


def get_num_threads() -> int:
    return thread_count()


def host_device() -> Device:
    """The CPU, or the reference if DRAGONLITE_DEVICE asks for that."""
    default = Device.default()
    return default if default.kind == "reference" else CPU


def gpu_or_host(index: int) -> Device:
    """The GPU with this index. If the machine has no usable GPU at all, warn and use the CPU."""
    try:
        require_gpu(0)
    except DeviceError as error:
        fall_back(error.message, "running on the CPU", error.fix or "")
        return host_device()
    require_gpu(index)
    return Device("gpu", index)

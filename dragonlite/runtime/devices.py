"""Which back end serves which device."""

from __future__ import annotations

import functools

from dragonlite.backends.base import Backend
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.backends.cuda.driver import require_gpu
from dragonlite.backends.reference import ReferenceBackend
from dragonlite.errors import DeviceError, fall_back
from dragonlite.graph.scopes import Device

CPU = Device("cpu")


@functools.cache
def backend_for(device: Device) -> Backend:
    if device.kind == "gpu":
        return CudaBackend(device.index)
    return ReferenceBackend() if device.kind == "reference" else CpuBackend()


def host_device() -> Device:
    """The CPU, or the reference if DRAGONLITE_DEVICE asks for that."""
    default = Device.default()
    return default if default.kind == "reference" else CPU


def gpu_or_host(index: int) -> Device:
    """For callers who ask for a GPU out of habit: with none at all, warn and use the CPU."""
    try:
        require_gpu(0)
    except DeviceError as error:
        fall_back(error.message, "running on the CPU", error.fix or "")
        return host_device()
    require_gpu(index)
    return Device("gpu", index)

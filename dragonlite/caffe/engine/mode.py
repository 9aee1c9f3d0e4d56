"""Caffe's global choice of device, which every pass of every net follows."""

from __future__ import annotations

import functools

from dragonlite.backends.base import Backend
from dragonlite.graph.scopes import Device, current_device
from dragonlite.runtime.devices import backend_for, gpu_or_host, host_device


class _Mode:
    chosen: Device | None = None
    gpu_index = 0


_mode = _Mode()
# Cached, so that a script that asks for a missing GPU in a loop is warned once.
_gpu_or_host = functools.cache(gpu_or_host)


def set_mode_cpu() -> None:
    _mode.chosen = host_device()


def set_mode_gpu() -> None:
    """Run nets on the GPU. With none, warn and stay on the CPU, or raise if DRAGONLITE_STRICT."""
    _mode.chosen = _gpu_or_host(_mode.gpu_index)


def set_device(device_id: int) -> None:
    """Choose the GPU that `set_mode_gpu` uses."""
    _mode.gpu_index = device_id
    if (_mode.chosen or Device.default()).kind == "gpu":
        set_mode_gpu()


def chosen_device() -> Device:
    """The device for a pass: that of `device_scope`, or else of the mode, or DRAGONLITE_DEVICE."""
    return current_device() or _mode.chosen or Device.default()


def current_backend() -> Backend:
    return backend_for(chosen_device())

"""`dragonlite device_query`."""

from __future__ import annotations

import platform
from typing import Annotated

import typer

from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.cli import messages
from dragonlite.cli.device import gpu_indices
from dragonlite.errors import DeviceError
from dragonlite.runtime.devices import gpu_count, require_gpu

# Caffe's labels, and CUDA's names for the values. CUDA 13 no longer reports some of them.
_PROPERTIES = {
    "Major revision number": "major",
    "Minor revision number": "minor",
    "Name": "name",
    "Total global memory": "totalGlobalMem",
    "Total shared memory per block": "sharedMemPerBlock",
    "Total registers per block": "regsPerBlock",
    "Warp size": "warpSize",
    "Maximum memory pitch": "memPitch",
    "Maximum threads per block": "maxThreadsPerBlock",
    "Maximum dimension of block": "maxThreadsDim",
    "Maximum dimension of grid": "maxGridSize",
    "Clock rate": "clockRate",
    "Total constant memory": "totalConstMem",
    "Texture alignment": "textureAlignment",
    "Concurrent copy and execution": "deviceOverlap",
    "Number of multiprocessors": "multiProcessorCount",
    "Kernel execution timeout": "kernelExecTimeoutEnabled",
}
_YES_OR_NO = ("deviceOverlap", "kernelExecTimeoutEnabled")


def device_query(
    gpu: Annotated[str, typer.Option(metavar="A,B|all", help="Describe only these GPUs.")] = "",
    check: Annotated[bool, typer.Option("--check", help="Also run a self-test on each.")] = False,
) -> None:
    """Describe the CPU and every GPU, or say why there is no GPU."""
    if gpu:
        messages.note(f"Querying GPUs {gpu}")
    else:
        _show("CPU", f"{platform.machine()}, {thread_count()} threads")
        try:
            require_gpu(0)
        except DeviceError as error:
            if check:
                raise
            messages.result(f"{error.message}; {error.fix}")
    for index in gpu_indices(gpu) if gpu else range(gpu_count()):
        _describe(index)
        if check:
            from dragonlite.cli.gpu_check import check_gpu  # which loads the CUDA back end

            check_gpu(index, _show)


def _describe(index: int) -> None:
    require_gpu(index)
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(index)
    _show("Device id", index)
    for label, name in _PROPERTIES.items():
        match value := properties.get(name):
            case None:
                pass
            case bytes():
                _show(label, value.decode(errors="replace"))
            case tuple() | list():
                _show(label, ", ".join(map(str, value)))
            case _:
                _show(label, ("Yes" if value else "No") if name in _YES_OR_NO else value)


def _show(label: str, value: object) -> None:
    messages.result(f"{label + ':':31}{value}")

"""Installs the pinned CuPy and CUDA packages into the cache."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import cache

# The redirection uses CuPy's private interfaces, so the version is exact.
CUPY = ("cupy-cuda13x==14.2.0", "cuda-pathfinder==1.10.2")
TOOLKIT = "cuda-toolkit[cudart,nvrtc,crt,cccl]==13.0.2"
# Later versions of cuDNN do not load without a driver.
LIBRARIES = ("nvidia-cudnn-cu13==9.19.0.56", "nvidia-cublas==13.1.0.3")
CUDNN_VARIABLE = "CUDA_ON_HOST_CUDNN"


class SetupError(RuntimeError):
    """Something that the simulated GPU needs is missing or could not be installed."""


@functools.cache
def cupy() -> Path:
    """The folder of CuPy for this Python. It has no NumPy, so the environment's own is used."""
    name = f"cupy-{sysconfig.get_config_var('SOABI')}-{cache.digest(CUPY)}"
    return cache.folder(name, lambda path: _install(path, "--no-deps", *CUPY), "installing CuPy")


@functools.cache
def toolkit() -> Path:
    """The folder that holds NVRTC in lib/ and the CUDA headers in include/."""
    name = f"toolkit-{cache.digest(TOOLKIT)}"
    packages = cache.folder(name, lambda path: _install(path, TOOLKIT), "installing NVRTC")
    return packages / "nvidia" / "cu13"


def wants_libraries() -> bool:
    return os.environ.get(CUDNN_VARIABLE) == "1"


@functools.cache
def libraries() -> Path:
    """The folder that holds cuDNN in cudnn/ and cuBLAS in cu13/, each with lib/ and include/."""
    name, notice = f"libraries-{cache.digest(LIBRARIES)}", "installing cuDNN and cuBLAS"
    return cache.folder(name, lambda to: _install(to, "--no-deps", *LIBRARIES), notice) / "nvidia"


def make_venv(path: Path) -> None:
    _call(sys.executable, "-m", "venv", path)


def pip_install(python: str | Path, *arguments: str | Path) -> None:
    _call(python, "-m", "pip", "install", "--quiet", "--no-user", "--no-input", *arguments)


def _install(target: Path, *arguments: str) -> None:
    python: str | Path = sys.executable
    if importlib.util.find_spec("pip") is None:
        python = cache.folder(f"pip-{cache.digest(sys.executable)}", make_venv) / "bin" / "python"
    pip_install(python, "--target", target, *arguments)


def _call(*command: str | Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        close_fds=False,  # hands on the lock of the folder being filled
    )
    if result.returncode:
        raise SetupError(f"`{' '.join(map(str, command))}` failed:\n{result.stdout}")

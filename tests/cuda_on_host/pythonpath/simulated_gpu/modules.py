"""Compiles a module twice: with NVRTC to prove it valid, and with g++ to run it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy

from . import cache, cubin, host_compiler, install, launch

PLAIN_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(")


class Module(cupy.cuda.function.Module):
    """What CuPy keeps behind a RawModule or RawKernel."""

    def __init__(self, stem: Path) -> None:
        super().__init__()
        contents = json.loads(stem.with_suffix(".json").read_text())
        self._set_mapping(contents["mangled_names"])
        self._thread_limits = contents["thread_limits"]
        self._stem = stem

    def get_function(self, name: str) -> "Function":
        if name not in self._thread_limits:
            # Not CUDADriverError, which needs a driver to look up its text.
            raise RuntimeError(f"CUDA_ERROR_NOT_FOUND: the module has no kernel {name!r}")
        return Function(launch.Kernel(name, self._stem, self._thread_limits[name]))


class Function(cupy.cuda.function.Function):
    """Lets CuPy pack the arguments as usual, and keeps what packing loses: types and extents."""

    def __init__(self, kernel: launch.Kernel) -> None:
        self._kernel = kernel

    def __call__(self, grid, block, args, *positional, **keywords) -> None:
        with launch.calling(self._kernel, args):
            super().__call__(grid, block, args, *positional, **keywords)


def compile_module(
    source, options=(), *, backend="nvrtc", name_expressions=None, log_stream=None, **unused
) -> Module:
    """Takes the place of `cupy.cuda.compiler._compile_module_with_cache`."""
    if "cupy/carray.cuh" in source or backend != "nvrtc":
        raise NotImplementedError(
            "the simulated GPU runs only RawModule and RawKernel code for NVRTC, not the kernels "
            "that CuPy generates for ufuncs, reductions, fills and strided copies"
        )
    expressions = tuple(name_expressions or ())
    key = cache.digest(source, options, expressions, install.TOOLKIT, host_compiler.fingerprint())
    stem = cache.root() / "kernels" / key
    if log_stream is not None or not stem.with_suffix(".json").exists():
        _build(source, options, expressions, log_stream, stem)
    return Module(stem)


def _build(source: str, options: tuple, expressions: tuple, log_stream, stem: Path) -> None:
    with cache.new_file(stem.with_suffix(".so")) as library, ThreadPoolExecutor(1) as pool:
        # Only NVRTC knows the kernels' names for sure. A guess lets g++ run at the same time.
        guess = {name: name for name in PLAIN_KERNEL.findall(source)}
        early_build = pool.submit(host_compiler.build_kernels, source, options, guess, library)
        binary, mangled_names = _run_nvrtc(source, options, expressions, log_stream)
        thread_limits = cubin.thread_limits(binary)
        # A kernel with C++ linkage can be asked for only through a name expression.
        kernels = {name: name for name in thread_limits if not name.startswith("_Z")}
        kernels |= {name: expression for expression, name in mangled_names.items()}
        if kernels == guess:
            early_build.result()
        else:
            early_build.exception()  # waits for it, whatever its outcome
            host_compiler.build_kernels(source, options, kernels, library)

    with cache.new_file(stem.with_suffix(".cu")) as file:
        file.write_text(source)
    with cache.new_file(stem.with_suffix(".json")) as file:  # last: it marks the entry complete
        limits = {name: thread_limits[name] for name in kernels}
        file.write_text(json.dumps({"mangled_names": mangled_names, "thread_limits": limits}))


def _run_nvrtc(source: str, options: tuple, expressions: tuple, log_stream) -> tuple[bytes, dict]:
    options += ("-ftz=true",)  # as CuPy does
    if log_stream is None:
        # The code never runs, so optimise only for a caller who may read register counts.
        options += ("--Ofast-compile=max",)
    binary, mangled_names = cupy.cuda.compiler.compile_using_nvrtc(
        source, options, name_expressions=expressions, log_stream=log_stream, cache_in_memory=True
    )
    return binary, mangled_names or {}

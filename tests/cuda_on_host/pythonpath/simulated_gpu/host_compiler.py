"""Builds shared libraries with g++: the checker's runtime, and CUDA C against the shim."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from . import cache
from .install import SetupError

NATIVE = Path(__file__).parent / "native"

COMMON_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions"),
    *("-fno-strict-aliasing", "-fcf-protection=none", "-U_FORTIFY_SOURCE"),
)
KERNEL_FLAGS = (
    # Unoptimised code compiles fastest, and keeps every access that the source makes.
    *("-O0", "-w", "-ffp-contract=off", "-fno-stack-protector", "-fno-threadsafe-statics"),
    "-fno-asynchronous-unwind-tables",
    # Only the sanitizers' calls are wanted: checker.cpp defines what they call.
    "-fsanitize=thread,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    "--param=tsan-instrument-func-entry-exit=0",
    *("-nostdlib", "-fno-use-linker-plugin"),
)

SHARED_DECLARATION = re.compile(
    r"""(?:(?P<extern>extern)\s+|static\s+)? (?P<volatile>volatile\s+)? __shared__ \s+
        (?:__align__\(\d+\)\s+)?
        (?P<type>[\w:\s]+?) \s+
        (?P<variables> \w+ \s* (?:[\[,][^;]*)? ) ;""",
    re.VERBOSE,
)
SHARED_VARIABLE = re.compile(r"(\w+)\s*((?:\[[^\]]*\]\s*)*)")
CONVERSION = re.compile(r'asm\("cvt\.([\w.]+) %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\)')
VECTOR_TYPE = re.compile(r"(?:float|double|int)[24]\b")
COMMENT_OR_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)


class HostCompileError(RuntimeError):
    """g++ could not build the code, most often because the shim lacks a CUDA function."""


@functools.cache
def compiler() -> str:
    path = shutil.which("g++")
    if path is None:
        raise SetupError("g++ is not on PATH; install it (Debian, Ubuntu: apt-get install g++)")
    return path


@functools.cache
def fingerprint() -> str:
    """Changes whenever the same source could give a different library."""
    binary = os.stat(compiler())
    files = [*sorted(NATIVE.iterdir()), Path(__file__)]
    return cache.digest(binary.st_size, binary.st_mtime, [file.read_bytes() for file in files])


def runtime_library() -> Path:
    return support_library('#include "checker.cpp"\n#include "scheduler.cpp"\n')


def support_library(source: str) -> Path:
    """An optimised, uninstrumented library, built once."""

    def fill(folder: Path) -> None:
        _compile(source, ["-O2"], folder / "library.so")

    return cache.folder(f"support/{cache.digest(source, fingerprint())}", fill) / "library.so"


def build_kernels(source: str, options: Iterable[str], kernels: dict[str, str], to: Path) -> None:
    """Builds CUDA C. `kernels` maps each symbol name to the C++ expression for that kernel."""
    headers = ["cuda_shim.h", "cuda_math.h", "kernel_info.h"]
    if VECTOR_TYPE.search(source):
        headers.append("cuda_vectors.h")
    lines = [f'#include "{header}"' for header in headers]
    source = CONVERSION.sub(lambda m: f"{m[2]} = sim_{m[1].replace('.', '_')}({m[3]})", source)
    lines += ['#line 1 "kernel.cu"', _rewrite_shared(source)]
    lines += [f"SIM_EXPORT_KERNEL({name}, {expression})" for name, expression in kernels.items()]
    macros = [option for option in options if option.startswith(("-D", "-U"))]
    _compile("\n".join(lines) + "\n", [*KERNEL_FLAGS, *macros], to)


def _rewrite_shared(source: str) -> str:
    """Turns each __shared__ variable into a reference to memory whose bounds are checked."""
    if "__shared__" not in source:
        return source

    def blank_comment(match: re.Match[str]) -> str:
        return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")

    def rewrite(match: re.Match[str]) -> str:
        before = match.string[: match.start()]
        if before.count("{") == before.count("}"):
            raise HostCompileError(f"the simulated GPU needs `{match[0]}` inside a function")
        macro = "SIM_DYNAMIC_SHARED" if match["extern"] else "SIM_SHARED"
        element = " ".join(f"{match['volatile'] or ''}{match['type']}".split())
        declarations = [
            f"{macro}({element}, {name}, {extents.strip()});"
            for name, extents in SHARED_VARIABLE.findall(match["variables"])
        ]
        return " ".join(declarations) + "\n" * match[0].count("\n")  # keeps line numbers

    return SHARED_DECLARATION.sub(rewrite, COMMENT_OR_STRING.sub(blank_comment, source))


def _compile(source: str, flags: list[str], output: Path) -> None:
    command = [compiler(), *COMMON_FLAGS, *flags, "-I", NATIVE, "-xc++", "-", "-o", output]
    command.append("-lgcc")  # for builtins such as popcount, which -nostdlib leaves undefined
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode:
        raise HostCompileError(f"g++ failed (the CUDA shim is in {NATIVE}):\n{result.stderr:.4000}")

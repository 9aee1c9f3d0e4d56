"""Machine code as data, and putting it where the processor can run it. This needs no LLVM."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dragonlite.base.cgroups import text_of
from dragonlite.base.lazy import cached_property
from dragonlite.errors import DeviceError

# The lines of /proc/cpuinfo by which LLVM chooses instructions and their order, on x86 and on Arm.
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU ", "Features")


@functools.cache
def processor_identity() -> str:
    """A cache key's part for the processor and the LLVM build, which decide the machine code."""
    spec = importlib.util.find_spec("llvmlite")
    assert spec and spec.origin
    compiler = os.stat(spec.origin)
    first_core = text_of(Path("/proc/cpuinfo"), 16384).partition("\n\n")[0]
    lines = [line for line in first_core.splitlines() if line.startswith(_CPU_FIELDS)]
    if not lines:
        from dragonlite.backends.cpu.codegen.llvm import host

        lines = [repr(host())]
    machine = "" if sys.platform == "win32" else os.uname().machine
    return f"{sys.platform} {machine} {compiler.st_size} {compiler.st_mtime_ns} {lines}"


def system_function(name: str) -> int:
    """The address of a function of the C library, such as `fmodf`."""
    if sys.platform == "win32":
        libraries = [ctypes.cdll.ucrtbase, ctypes.windll.kernel32, ctypes.windll.ntdll]
    else:
        libraries = [ctypes.CDLL(None)]
    function = next(getattr(x, name) for x in libraries if hasattr(x, name))
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Code:
    """Position-independent machine code with its constants. It is loaded at the start of a page.

    `imports` gives, for each function of the C library that they call, where its address goes.
    """

    def __init__(self, content: bytes, imports: Mapping[str, int]):
        self._content, self._imports = content, imports

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self._content, self._imports)

    @property
    def address(self) -> int:
        """Where the code is in this process. It stays there for as long as this object lives."""
        return self._pages.address

    @cached_property
    def _pages(self) -> _Pages:
        content = bytearray(self._content or b"\0")
        for name, offset in self._imports.items():
            content[offset : offset + 8] = system_function(name).to_bytes(8, sys.byteorder)
        return _Pages(bytes(content))


def _refusal(reason: str) -> DeviceError:
    return DeviceError(
        f"the system refuses memory for compiled code: {reason}",
        fix="allow this process executable memory, or ship the net with `dragonlite compile`",
    )


class _Pages:
    """Memory that is first written and then run, but is never open to both."""

    if sys.platform == "win32":

        def __init__(self, content: bytes):
            commit, release, writable, runnable = 0x3000, 0x8000, 0x04, 0x20
            system, size = ctypes.WinDLL("kernel32"), ctypes.c_size_t(len(content))
            system.VirtualAlloc.restype = ctypes.c_void_p
            self.address: int = system.VirtualAlloc(None, size, commit, writable)
            if not self.address:
                raise _refusal(ctypes.FormatError())
            start = ctypes.c_void_p(self.address)
            weakref.finalize(self, system.VirtualFree, start, None, release).atexit = False
            ctypes.memmove(start, content, len(content))
            if not system.VirtualProtect(start, size, runnable, ctypes.byref(ctypes.c_ulong())):
                raise _refusal(ctypes.FormatError())
            system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)

    else:

        def __init__(self, content: bytes):
            # Python's own `mmap` would unmap it at exit, when workers may still be spinning in it.
            system, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(len(content))
            system.mmap.restype = ctypes.c_ssize_t
            writable, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
            self.address: int = system.mmap(None, size, writable, private, -1, ctypes.c_int64(0))
            if self.address == -1:
                raise _refusal(os.strerror(ctypes.get_errno()))
            start = ctypes.c_void_p(self.address)
            weakref.finalize(self, system.munmap, start, size).atexit = False
            ctypes.memmove(start, content, len(content))
            if system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise _refusal(os.strerror(ctypes.get_errno()))
            if sys.platform == "darwin":  # Linux does this within mprotect
                system.sys_icache_invalidate(start, size)

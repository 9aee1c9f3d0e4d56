"""The thread pool: Python threads that spin in native code during a run, and sleep between runs."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from pathlib import Path

import numpy as np

from dragonlite.backends.cpu.run.code import Code, processor_identity, system_function
from dragonlite.base import cache
from dragonlite.base.turns import around_fork
from dragonlite.core.memory import Memory, aligned_zeros

# Idle turns before a worker sleeps: about a millisecond, which bridges the Python between steps.
_PATIENCE = 40_000
# The layout of %State in pool.ll, in 64-bit words.
_HEADER_WORDS, _SHARE_WORDS, _THREADS_WORD, _YIELD_WORD = 32, 16, 19, 21

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

# Denormal numbers, which decaying momentum is full of, are very slow on many x86 processors.
_X86 = """
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
define internal i64 @flush_denormals() nounwind {
  %cell = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %old = load i32, ptr %cell
  %mode = zext i32 %old to i64
  %flushing = or i64 %mode, 32832
  call void @restore_mode(i64 %flushing)
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) nounwind {
  %cell = alloca i32
  %bits = trunc i64 %mode to i32
  store i32 %bits, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
"""
_PORTABLE = """
define internal void @relax() nounwind { ret void }
define internal i64 @flush_denormals() nounwind { ret i64 0 }
define internal void @restore_mode(i64 %mode) nounwind { ret void }
"""


def native_source(triple: str) -> str:
    text = Path(__file__).with_name("pool.ll").read_text()
    return text + (_X86 if triple.startswith("x86_64") else _PORTABLE)


def _compiled() -> tuple[Code, dict[str, int]]:
    from dragonlite.backends.cpu.codegen.llvm import compile_for_host, host

    return compile_for_host(native_source(host().triple))


@functools.cache
def _native() -> tuple[Code, dict[str, int]]:
    return cache.recalled(cache.key_of("pool", processor_identity()), _compiled)


class Pool:
    """Worker threads, and one arena for the temporaries of all programs.

    They can share it since a caller holds `turn`, so only one program runs at a time.
    """

    def __init__(self, threads: int):
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        self._code, functions = _native()
        run, serve = (self._code.address + functions[name] for name in ("run", "serve"))
        #: The address of the kernel that copies bytes.
        self.copy = self._code.address + functions["copy"]
        self._run = ctypes.CFUNCTYPE(None, pointer, pointer, number, pointer, number)(run)
        self._serve = ctypes.CFUNCTYPE(None, pointer, number, number)(serve)
        self._state = aligned_zeros(8 * (_HEADER_WORDS + threads * _SHARE_WORDS)).view(np.int64)
        self._state[_THREADS_WORD] = threads
        self._state[_YIELD_WORD] = system_function(_YIELD)
        self._address = self._state.ctypes.data
        self.turn = threading.RLock()
        self._arena = Memory(0)
        self._alarms = [threading.Lock() for _ in range(1, threads)]
        for number_in_pool, alarm in enumerate(self._alarms, start=1):
            alarm.acquire()
            name = f"dragonlite-{number_in_pool}"
            threading.Thread(None, self._work, name, (number_in_pool, alarm), daemon=True).start()

    def _work(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._serve(self._address, number, _PATIENCE)

    def arena(self, nbytes: int, program: object) -> Memory:
        """Memory for temporaries. It is given back when the `program` that made it grow dies."""
        arena = self._arena
        if nbytes > arena.nbytes:
            self._arena = arena = Memory(0)
            arena = Memory(nbytes)
            arena.host(True)  # if there is no room for it, smaller programs must still run
            self._arena = arena
            weakref.finalize(program, _give_back, weakref.ref(self), nbytes).atexit = False
        return arena

    def give_back_arena(self, nbytes: int) -> None:
        """Drop the arena if it has this size. A program that is running holds it to the end."""
        if self._arena.nbytes == nbytes:
            self._arena = Memory(0)

    def run(
        self, launches: int, count: int, scratch: int, scratch_stride: int, shared: bool
    ) -> None:
        """Run the table of launches at this address. Workers wake only if one is `shared`."""
        for alarm in self._alarms if shared else ():
            if alarm.locked():
                alarm.release()
        self._run(self._address, launches, count, scratch, scratch_stride)


def _give_back(reference: weakref.ref[Pool], nbytes: int) -> None:
    if alive := reference():
        alive.give_back_arena(nbytes)


_pools: dict[int, Pool] = {}
#: Each caller's pool with no workers. So callers that use one thread each run side by side.
_own = threading.local()


def pool(threads: int) -> Pool:
    pools: dict[int, Pool] = _pools if threads > 1 else vars(_own).setdefault("pools", {})
    return pools.get(threads) or pools.setdefault(threads, Pool(threads))


around_fork(after_in_child=_pools.clear)  # a child has none of the workers

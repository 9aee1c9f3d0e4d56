"""The thread pool: Python threads that spin in native code during a run, and sleep between runs."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from importlib import resources

import numpy as np

from dragonlite.backends.cpu.codegen.jit import jit
from dragonlite.core.memory import aligned_zeros

# Idle turns before a worker sleeps: about a millisecond, which bridges the Python between steps.
_PATIENCE = 40_000
# The layout of %State in pool.ll, in 64-bit words.
_HEADER_WORDS, _SHARE_WORDS, _THREADS_WORD, _YIELD_WORD = 32, 16, 19, 21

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
    text = resources.files(__package__).joinpath("pool.ll").read_text()
    return text + (_X86 if triple.startswith("x86_64") else _PORTABLE)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Pool:
    def __init__(self, threads: int):
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        run, serve = jit().load([native_source(jit().triple)], (".run", ".serve"))
        self._run = ctypes.CFUNCTYPE(None, pointer, pointer, number, pointer, number)(run)
        self._serve = ctypes.CFUNCTYPE(None, pointer, number, number)(serve)
        self._state = aligned_zeros(8 * (_HEADER_WORDS + threads * _SHARE_WORDS)).view(np.int64)
        self._state[_THREADS_WORD] = threads
        self._state[_YIELD_WORD] = _yield_function()
        self._address = self._state.ctypes.data
        self._turn = threading.RLock()  # reentrant for the reason that a bound program's is
        self._alarms = [threading.Lock() for _ in range(1, threads)]
        for number_in_pool, alarm in enumerate(self._alarms, start=1):
            alarm.acquire()
            name = f"dragonlite-{number_in_pool}"
            threading.Thread(None, self._work, name, (number_in_pool, alarm), daemon=True).start()

    def _work(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._serve(self._address, number, _PATIENCE)

    def run(self, launches: int, count: int, scratch: int, scratch_stride: int) -> None:
        """Run the table of launches at this address. Callers in other threads wait their turn."""
        with self._turn:
            for alarm in self._alarms:
                if alarm.locked():
                    alarm.release()
            self._run(self._address, launches, count, scratch, scratch_stride)


@functools.cache
def pool(threads: int) -> Pool:
    return Pool(threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)  # a child has none of the threads

"""From LLVM IR to machine code, for this processor or another."""

from __future__ import annotations

import ctypes
import functools
import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Self

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from dragonlite.backends.cpu.codegen.linker import link
from dragonlite.backends.cpu.run.code import Code
from dragonlite.base import cache_files
from dragonlite.base.cache import digest
from dragonlite.base.lazy import cached_property
from dragonlite.base.progress import tracked
from dragonlite.base.turns import Turn, around_fork

# More compiler threads would only wait for the one that traces.
_MOST_THREADS = 8

# LLVM works without Python's lock, and has locks of its own, which a child must not inherit taken.
# So each thread holds a turn while it is inside LLVM, and a fork waits for them all.
_own, _gate = threading.local(), Turn()
_turns: weakref.WeakSet[Turn] = weakref.WeakSet()
_stopped: list[Any] = []


def _outside_forks() -> AbstractContextManager[object]:
    """This thread's lock, to hold while inside LLVM so that a fork waits."""
    if not hasattr(_own, "turn"):
        with _gate.lock:
            _turns.add(turn := Turn())
            _own.turn = turn
    lock: AbstractContextManager[object] = _own.turn.lock
    return lock


def _stop_all() -> None:
    _gate.lock.acquire()
    _stopped[:] = [turn.lock for turn in _turns]
    for lock in _stopped:
        lock.acquire()


def _resume_all() -> None:
    for lock in (*_stopped, _gate.lock):
        lock.release()


around_fork(before=_stop_all, after_in_parent=_resume_all)


class CodeTarget(NamedTuple):
    """A system and a processor, in LLVM's words."""

    triple: str
    cpu: str
    #: Such as "+avx2,-avx512f".
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> CodeTarget:
    """The target for this machine. Its objects are ELF on every system, since we link them."""
    with _outside_forks():
        llvm.initialize_native_target()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask every system; the processor's name then decides
            features = ""
        own, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not own.startswith("x86_64"):
        # macOS and Windows keep a register for themselves.
        reserved = "" if "linux" in own else ",+reserve-x18"
        return CodeTarget("aarch64-unknown-linux-gnu", cpu, (features + reserved).lstrip(","))
    system = "pc-windows-msvc-elf" if "windows" in own else "unknown-linux-gnu"
    return CodeTarget(f"x86_64-{system}", cpu, features)


def _machine(target: CodeTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _parsed(text: str, machine: Any) -> Any:
    """A module in a context of its own, which another thread may then compile."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Tracing has hoisted and merged already. More passes double the time and gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(machine, options))
    return module


def _object_of(module: Any, machine: Any) -> bytes:
    """`machine.emit_object`, without the lock that llvmlite puts round every call.

    LLVM needs none, as long as each thread has its own machine and each module its own context.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


class Compiler:
    """A `with` block in which other threads compile modules of IR, while the caller writes more.

    The cache has the object of any text that was compiled before.
    """

    def __init__(self, target: CodeTarget, threads: int = 1):
        self._target, self._most_helpers = target, min(threads, _MOST_THREADS) - 1
        self._numbers: dict[str, int] = {}
        #: Object files, by their modules' numbers.
        #: A helper leaves its exception in place of an object.
        self._objects: dict[int, bytes | Exception] = {}
        self._new: dict[int, str] = {}
        self._waiting: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for _ in self._unclaimed():
            pass
        self._dismiss_helpers()

    @cached_property
    def _machine(self) -> Any:
        return _machine(self._target)

    def add(self, text: str) -> int:
        """The number of this module among the `objects`. Equal texts get one."""
        if text not in self._numbers:
            number = self._numbers[text] = len(self._numbers)
            key = digest(f"{llvm.llvm_version_info} {self._target} {text}".encode())
            if (stored := cache_files.load(key)) is not None:
                self._objects[number] = bytes(stored)
                return number
            self._new[number] = key
            with _outside_forks():
                self._waiting.put((number, _parsed(text, self._machine)))
                if len(self._helpers) < min(self._most_helpers, len(self._new) - 1):
                    helper = threading.Thread(
                        target=self._help, args=[_machine(self._target)], daemon=True
                    )
                    helper.start()
                    self._helpers.append(helper)
        return self._numbers[text]

    def _help(self, machine: Any) -> None:
        while item := self._waiting.get():
            try:
                with _outside_forks():
                    self._objects[item[0]] = _object_of(item[1], machine)
            except Exception as error:
                self._objects[item[0]] = error

    def _unclaimed(self) -> Iterator[tuple[int, Any]]:
        with suppress(queue.Empty):
            while item := self._waiting.get_nowait():
                yield item

    def _dismiss_helpers(self) -> None:
        for _ in self._helpers:
            self._waiting.put(None)
        while self._helpers:
            self._helpers[-1].join()
            self._helpers.pop()

    def objects(self) -> list[bytes]:
        """An object file for each module."""
        share = -(-self._waiting.qsize() // (len(self._helpers) + 1))
        for number, module in tracked(self._unclaimed(), "Compiling", share):
            with _outside_forks():
                self._objects[number] = _object_of(module, self._machine)
        self._dismiss_helpers()
        objects = []
        for number, made in sorted(self._objects.items()):
            if isinstance(made, Exception):
                raise made
            if number in self._new:
                cache_files.save(self._new[number], [made])
            objects.append(made)
        return objects


def compile_object(text: str, target: CodeTarget) -> bytes:
    with Compiler(target) as compiler:
        compiler.add(text)
        return compiler.objects()[0]


def compile_for_host(text: str) -> tuple[Code, dict[str, int]]:
    """The code of one module, and where its functions start."""
    code, (functions,) = link([compile_object(text, host())])
    return code, functions

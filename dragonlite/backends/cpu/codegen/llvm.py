"""From LLVM IR to machine code, for this processor or another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from dragonlite.backends.cpu.codegen.linker import link
from dragonlite.backends.cpu.run.code import Code
from dragonlite.base import cache_files
from dragonlite.base.cache import digest
from dragonlite.base.progress import tracked
from dragonlite.base.turns import Turn, around_fork

# LLVM works without Python's lock, so a fork waits for it. In the child, the turn is a new one.
_turn = Turn()
around_fork(before=lambda: _turn.lock.acquire(), after_in_parent=lambda: _turn.lock.release())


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
    """This machine. Its objects are ELF on every system, since we link them ourselves."""
    with _turn.lock:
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


@functools.cache
def _machine(target: CodeTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_object(text: str, target: CodeTarget) -> bytes:
    """An object file for one module of IR. The cache has it, if the same text was compiled."""
    key = digest(f"{llvm.llvm_version_info} {target} {text}".encode())
    if (stored := cache_files.load(key)) is not None:
        return bytes(stored)
    with _turn.lock:
        machine, module = _machine(target), llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # Tracing has hoisted and merged already. More passes double the time and gain nothing.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, llvm.create_pass_builder(machine, options))
        code = bytes(machine.emit_object(module))
    cache_files.save(key, [code])
    return code


def compile_for_host(texts: Sequence[str]) -> tuple[Code, list[dict[str, int]]]:
    """The code of these modules, and for each of them, where its functions start."""
    return link([compile_object(text, host()) for text in tracked(texts, "Compiling")])

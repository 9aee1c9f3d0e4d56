"""From LLVM IR to the address of a function. llvmlite is imported on first use."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from dragonlite.backends.cpu.codegen import cache
from dragonlite.backends.cpu.codegen.printer import KERNEL_NAME
from dragonlite.base.progress import tracked
from dragonlite.base.turns import Turn, around_fork

# LLVM works without Python's lock, so a fork waits for it. In the child, the turn is a new one.
_turn = Turn()
around_fork(before=lambda: _turn.lock.acquire(), after_in_parent=lambda: _turn.lock.release())


def compile_object(text: str, machine: Any) -> bytes:
    """`machine` is LLVM's description of the target."""
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Tracing has hoisted and merged already. More passes double the time and gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(machine, options))
    return bytes(machine.emit_object(module))


class Jit:
    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self._llvm = llvm
        try:
            self.features = llvm.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot ask every system; the processor's name then decides
            self.features = llvm.FeatureMap()
        self._cpu = llvm.get_host_cpu_name()
        self._machine = self._new_machine()
        self.triple: str = self._machine.triple
        self._identity = (
            f"{llvm.llvm_version_info} {self.triple} {self._cpu} {self.features.flatten()}"
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
        # Workers may still be spinning in this code while the interpreter exits.
        self._engine.close = lambda: None
        self._loaded: set[str] = set()

    def _new_machine(self) -> Any:
        target = self._llvm.Target.from_default_triple()
        return target.create_target_machine(self._cpu, self.features.flatten(), opt=2, jit=True)

    def load(self, texts: Sequence[str], suffixes: Sequence[str] = ("",)) -> list[int]:
        """For each module, the address of the function KERNEL_NAME + suffix for each suffix."""
        keys = [hashlib.sha256((self._identity + text).encode()).hexdigest()[:40] for text in texts]
        with _turn.lock:
            for key, text in tracked(zip(keys, texts, strict=True), "Compiling", len(keys)):
                if key in self._loaded:
                    continue
                code = cache.load(key)
                if code is None:
                    code = compile_object(
                        text.replace(f"@{KERNEL_NAME}", f"@k{key}"), self._machine
                    )
                    cache.save(key, code)
                self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(code))
                self._loaded.add(key)
            self._engine.finalize_object()
            return [
                self._engine.get_function_address(f"k{key}{s}") for key in keys for s in suffixes
            ]


@functools.cache
def jit() -> Jit:
    with _turn.lock:
        return Jit()

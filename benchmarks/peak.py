"""The most multiply-adds that the machine can do, and how many a workload has."""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from workloads import Gpt, Workload

from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.codegen.llvm import compile_for_host

CHAINS, TURNS, RUNS = 12, 20_000_000, 5


def _fma_loop(lanes: int) -> str:
    """LLVM IR: independent chains of fused multiply-adds on registers."""
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    fma, factors = f"@llvm.fma.v{lanes}f32", f"{vector} %s0, {vector} %s0"
    return "\n".join(
        [
            f"declare {vector} {fma}({vector}, {vector}, {vector})",
            "define void @KERNEL(ptr %p) nounwind {\nentry:",
            *(f"%s{i} = load volatile {vector}, ptr %p, align 4" for i in chains),
            "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%a{i} = phi {vector} [%s{i}, %entry], [%b{i}, %loop]" for i in chains),
            *(f"%b{i} = call {vector} {fma}({factors}, {vector} %a{i})" for i in chains),
            f"%next = add i64 %i, 1\n%more = icmp slt i64 %next, {TURNS}",
            "br i1 %more, label %loop, label %done\ndone:",
            *(f"store volatile {vector} %b{i}, ptr %p, align 4" for i in chains),
            "ret void\n}",
        ]
    )


def peak_flops() -> float:
    machine = CpuBackend().machine
    code, functions = compile_for_host(_fma_loop(machine.lanes))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address + functions["KERNEL"])
    zeros = [ctypes.create_string_buffer(64) for _ in range(machine.threads)]
    times = []
    with ThreadPoolExecutor(machine.threads) as threads:
        for _ in range(RUNS):
            start = time.perf_counter()
            list(threads.map(loop, zeros))
            times.append(time.perf_counter() - start)
    return 2 * machine.threads * machine.lanes * CHAINS * TURNS / min(times)


def step_flops(workload: Workload | Gpt) -> int:
    """Counted as direct convolution, and training as three forward passes."""
    if isinstance(workload, Gpt):
        return workload.flops
    command = [sys.executable, "-m", "dragonlite", "summary", workload.prototxt, "--json"]
    return json.loads(subprocess.check_output(command))["flops"] * (3 if workload.trains else 1)

"""What a function compiles to, as text."""

from __future__ import annotations

from dragonlite.backends.base import Backend
from dragonlite.report.graphs import place_of
from dragonlite.report.plans import plan_lines
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.pipeline import Pipeline


def explanation(work: Executable | Pipeline, backend: Backend) -> list[str]:
    if isinstance(work, Executable):
        if plans := [program.plan for program in work.programs(backend) if program.plan]:
            return plan_lines(plans, work.last_sizes)
        return ["The reference runs each operator in NumPy, with no plan."]
    lines = []
    for stretch, host in zip(work._stretches, work._hosts, strict=False):
        lines += explanation(stretch.executable, backend) if stretch.outputs else []
        lines += ["", f"In Python: {type(host.op).__name__}, from {place_of(host.origin)}", ""]
    return lines + explanation(work._stretches[-1].executable, backend)

"""What a function compiles to, as text."""

from __future__ import annotations

from dragonlite.backends.base import Backend
from dragonlite.core.sizes import Sizes
from dragonlite.report.graphs import place_of
from dragonlite.report.plans import plan_lines
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.pipeline import Pipeline


def last_sizes(work: Executable) -> Sizes | None:
    """Those of the last new shapes that it ran on."""
    return next((x.sizes for x in reversed(work._bindings.values()) if x.runs), None)


def explanation(work: Executable | Pipeline, backend: Backend) -> list[str]:
    if isinstance(work, Executable):
        if backend not in work._programs:
            work._programs[backend] = backend.compile(work._task)
        plan = getattr(work._programs[backend], "plan", None)
        if plan is None:
            return ["The reference runs each operator in NumPy, with no plan."]
        return plan_lines(plan, last_sizes(work))
    lines = []
    for stretch, host in zip(work._stretches, work._hosts, strict=False):
        lines += explanation(stretch.executable, backend) if stretch.outputs else []
        lines += ["", f"In Python: {type(host.op).__name__}, from {place_of(host.origin)}", ""]
    return lines + explanation(work._stretches[-1].executable, backend)

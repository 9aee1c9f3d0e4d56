"""What a function compiles to, as text."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.backends.base import Backend
from dragonlite.report.graphs import place_of
from dragonlite.report.plans import plan_lines
from dragonlite.runtime.cutting import HostNode
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.schedule import Stage, operations_in
from dragonlite.runtime.segment import NOTHING, Segment
from dragonlite.runtime.segment_metadata import Way


def forward_executable(stage: Stage) -> Executable:
    """The forward executable of a function's segment, whose graph is the same for all shapes."""
    assert isinstance(stage, Segment)
    metadata = stage.metadata(tuple(storage.shape for storage in stage.inputs))
    return metadata.variant(Way.FORWARD, NOTHING, accumulates=True).executable


def kernel_lines(executable: Executable, backend: Backend) -> list[str]:
    programs = executable.compile_again(backend).programs
    if plans := [program.plan for program in programs if program.plan]:
        return plan_lines(plans, executable.last_sizes)
    return ["The reference runs each operator in NumPy, with no plan."]


def explanation(stages: Sequence[Stage], backend: Backend) -> list[str]:
    lines = []
    for stage in stages:
        if isinstance(stage, HostNode):
            op, origin = stage.node.op, stage.node.origin
            lines += ["", f"In Python: {type(op).__name__}, from {place_of(origin)}", ""]
        elif stage is stages[-1] or any(x.outputs for x in operations_in(stage)):
            lines += kernel_lines(forward_executable(stage), backend)
    return lines

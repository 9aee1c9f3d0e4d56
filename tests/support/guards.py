"""A CPU back end that puts guard zones round every buffer, and checks them after each run.

The pattern is a NaN, and fills the temporaries too, so a stray read spoils the result.
"""

from dataclasses import replace

from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.codegen.compiling import programs_of
from dragonlite.backends.cpu.run import program
from dragonlite.backends.cpu.run.pool import pool
from dragonlite.compiler.fusion import in_running_order
from dragonlite.compiler.memory import Arena, nbytes
from dragonlite.compiler.plan import make_plans
from dragonlite.core.memory import Memory, Unchanging

ZONE, PATTERN = 256, 0xFF


class _Fenced(Memory):
    def __init__(self, contents):
        super().__init__(contents.size + 2 * ZONE)
        self.bytes = self.host(write=True)
        self.bytes[:] = PATTERN
        self.inside = self.bytes[ZONE : ZONE + contents.size]
        self.inside[:] = contents

    def host_address(self, write):
        return super().host_address(write) + ZONE

    def intact(self):
        zones = self.bytes[:ZONE], self.bytes[ZONE + self.inside.size :]
        return all((zone == PATTERN).all() for zone in zones)


def _spaced(arena):
    return Arena(
        arena.tensors, arena.packing._replace(needs=[x + ZONE for x in arena.packing.needs])
    )


class _GuardedRun(program.BoundProgram):
    """Temporaries share memory, so their zones are laid and checked around each launch."""

    def __init__(self, owner, sizes):
        super().__init__(owner, sizes)
        plan, offsets = owner.plan, owner.plan.arena.offsets(sizes)
        self.scratch_stride += ZONE
        self._end = self.arena_bytes + owner.threads * self.scratch_stride
        scratch = range(self._end - ZONE, self.arena_bytes - 1, -self.scratch_stride)
        starts = zip(plan.arena.tensors, offsets, strict=False)
        ends = {x: start + sizes(nbytes(x)) for x, start in starts}
        self._zones = [
            [*scratch, *(ends[y] for x in group.stored if (y := plan.layout[x].base) in ends)]
            for group in in_running_order(plan.groups, sizes)
        ]

    def __call__(self, inputs, outputs, taken):
        given = inputs, outputs, taken.memories
        fenced = {x: _Fenced(x.host(write=False)[: x.nbytes]) for some in given for x in some}
        reads, writes, others = ([fenced[x] for x in some] for some in given)
        workers = pool(self._threads)
        with self._turn.lock, workers.turn:
            workers.arena(self._end, self).host(write=True)[: self._end] = PATTERN
            super().__call__(reads, writes, Unchanging(others))
        assert all(x.intact() for x in fenced.values()), "a write beside an input or output"
        for x in outputs:
            x.host(write=True)[: x.nbytes] = fenced[x].inside

    def _launch(self, workers, first, count, arena):
        memory = workers.arena(self._end, self).host(write=True)
        for launch in range(first, first + count):
            zones = [memory[start : start + ZONE] for start in self._zones[launch]]
            for zone in zones:
                zone[:] = PATTERN
            super()._launch(workers, launch, 1, arena)
            assert all((zone == PATTERN).all() for zone in zones), "a write beyond a temporary"


class _GuardedProgram(program.CpuProgram):
    def bind(self, sizes):
        return _GuardedRun(self, sizes)


class GuardedBackend(CpuBackend):
    def __init__(self, machine=None):
        super().__init__(machine)
        self.identity, self.repeats = None, False

    def compile(self, task):
        plans = [replace(plan, arena=_spaced(plan.arena)) for plan in make_plans(task, self)]
        return [_GuardedProgram(*each) for each in programs_of(plans, self.machine)]

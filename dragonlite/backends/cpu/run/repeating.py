"""Several bound programs, with copies between them, run many times over in one native call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite.backends.base import Call, Transfer
from dragonlite.backends.cpu.run.pool import pool
from dragonlite.backends.cpu.run.program import LAUNCH_WORDS, WORD, BoundProgram


def repeat(items: Sequence[Call | Transfer], times: int, threads: int) -> None:
    """No two calls may have the same program, since each program has one table."""
    calls = [(x, x.run) for x in items if isinstance(x, Call) and isinstance(x.run, BoundProgram)]
    programs, workers = [program for _, program in calls], pool(threads)
    transfers = [x for x in items if isinstance(x, Transfer)]
    first = [
        (x.target.host_address(True), x.source.host_address(False), x.nbytes) for x in transfers
    ]
    strides = [(x.target_step, x.source_step, 0) for x in transfers]
    turns = np.arange(times)[:, None, None]
    arguments = np.array(first, np.int64) + turns * np.array(strides, np.int64)

    with workers.turn:
        temporaries = max(program.arena_bytes for program in programs)
        stride = max(program.scratch_stride for program in programs)
        held = workers.arena(temporaries + threads * stride, programs[0])
        arena = held.host_address(True)
        filled = iter([x.fill(call.inputs, call.outputs, call.taken, arena) for call, x in calls])
        places = iter(range(arguments.ctypes.data, 2**63, arguments.strides[1]))
        heads = [
            next(filled) if isinstance(x, Call) else np.array([workers.copy, next(places), 1])
            for x in items
        ]
        # From one turn to the next, only the place of each transfer's arguments moves on.
        moves = [
            np.zeros_like(head) if isinstance(x, Call) else (0, arguments.strides[0], 0)
            for x, head in zip(items, heads, strict=True)
        ]
        table = np.concatenate(heads) + turns[:, 0] * np.concatenate(moves)
        count, shared = table.nbytes // (WORD * LAUNCH_WORDS), any(x.is_shared for x in programs)
        workers.run(table.ctypes.data, count, arena + temporaries, stride, shared)

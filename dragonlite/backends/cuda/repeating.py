"""A step's programs, with the copies between them, as one CUDA graph launched many times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.backends.base import Call, Transfer
from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer, Pointer
from dragonlite.backends.cuda.graphs import Submission
from dragonlite.backends.cuda.kernels import bundled
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.backends.cuda.program import BoundProgram
from dragonlite.backends.cuda.settings import current_settings
from dragonlite.backends.cuda.skeletons import SCALAR
from dragonlite.backends.cuda.steps import KernelStep, Launch
from dragonlite.core.dtypes import INT64, UINT8, UINT32
from dragonlite.core.memory import Memory
from dragonlite.core.sizes import Sizes
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.values import Index

_KEPT_COPIERS = 16


class _Copy(NamedTuple):
    """A `Transfer`, without its memories."""

    nbytes: int
    source_step: int
    target_step: int


def _copy_kernel(copy: _Copy, buffer: int, times: int, turns: Address) -> Kernel:
    """The copy from buffer number `buffer` to the next.

    A graph's arguments never change. So if the copy's offset grows with each repeat, each thread
    counts the repeats in its own element of `turns`.
    """
    k, word = Kernel(SCALAR), UINT8 if any(n % UINT32.itemsize for n in copy) else UINT32
    (i,) = k.split_tasks(copy.nbytes // word.itemsize)
    turn: Index = 0
    if turns.nbytes != turns.offset:
        turn = k.pointer(turns)[i]
        k.pointer(turns)[i] = turn + 1
    source, target = (
        k.pointer(Address(buffer + side, 0, copy.nbytes + step * (times - 1), word))
        + turn * (step // word.itemsize)
        for side, step in enumerate(copy[1:])
    )
    target[i] = source[i]
    return k


class Repeater:
    """`Backend.repeat` for a GPU. The copies between programs become kernels of ours."""

    def __init__(self, gpu: Gpu):
        self._gpu = gpu
        self._copier = functools.lru_cache(_KEPT_COPIERS)(self._compile_copies)

    def _compile_copies(self, copies: tuple[_Copy, ...], times: int) -> tuple[list[Launch], int]:
        """The launches that make `copies`, and the size of the buffer that counts their turns."""
        kernels, end = [], 0
        for number, copy in enumerate(copies):
            start, end = end, end + copy.nbytes * INT64.itemsize * any(copy[1:])
            kernels.append(_copy_kernel(copy, 2 * number, times, Address(-1, start, end, INT64)))
        launched = bundled(kernels)
        functions = self._gpu.load(list(map(print_kernel, launched)))
        steps = (KernelStep(self._gpu, *pair) for pair in zip(functions, launched, strict=True))
        return [step.bind(Sizes({}), current_settings()) for step in steps], end

    def _copying(self, transfers: Sequence[Transfer], times: int) -> Submission:
        gpu, buffers = self._gpu, []
        copies = tuple(_Copy(x.nbytes, x.source_step, x.target_step) for x in transfers)
        launches, turn_bytes = self._copier(copies, times)
        for x in transfers:
            buffers += [gpu.buffer(x.source), gpu.buffer(x.target, write=True)]
        buffers.append(gpu.allocate(turn_bytes))

        def issue(given: Sequence[GpuBuffer], arena: Pointer, which: range) -> None:
            for number in which:
                launches[number].issue([buffer.pointer for buffer in given], 0)

        last_uses = [len(launches)] * len(buffers)
        return Submission((copies, times), buffers, 0, range(len(launches)), issue, last_uses, True)

    def repeat(self, items: Sequence[Call | Transfer], times: int) -> None:
        works, written = [], list[Memory]()
        with self._gpu.current():
            for _, some in itertools.groupby(items, type):
                run = list(some)
                if transfers := [x for x in run if isinstance(x, Transfer)]:
                    works.append(self._copying(transfers, times))
                    written += [x.target for x in transfers]
                for call in (x for x in run if isinstance(x, Call)):
                    assert isinstance(call.run, BoundProgram)
                    works.append(call.run.work(call.inputs, call.outputs, call.taken))
                    written += call.outputs
            self._gpu.queue.repeat(works, times)
            for memory in written:
                memory.refresh_views()

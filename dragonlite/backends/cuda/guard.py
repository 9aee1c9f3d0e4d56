"""Judges a step on the GPU itself, so that its update need not wait for the host.

The first step that fails sets an error word, and copies aside what its update will overwrite.
Later steps run on harmlessly, until the host reads the word and puts those values back.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from importlib import resources

import numpy as np

from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer, Pointer
from dragonlite.backends.cuda.graphs import Work
from dragonlite.backends.cuda.printer import BLOCK_THREADS, c_type
from dragonlite.core.dtypes import FLOAT32, INT32, DType
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage

# Arrays for one launch of `rescue`. They take a quarter of the 4 kB that arguments may.
_SEGMENTS = 64
_RESCUE_THREADS = 16 * BLOCK_THREADS
_MOST_WATCH_THREADS = 256 * BLOCK_THREADS
# Values in a record start at multiples of this, which suits float64 too.
_WORD_BYTES = 8
_BYTE = np.dtype(np.uint8)


@functools.cache
def source(dtype: DType) -> str:
    text = resources.files(__package__).joinpath("guard.cu").read_text(encoding="ascii")
    each = " ".join(f"F({n})" for n in range(_SEGMENTS))
    return f"typedef {c_type(dtype)} real;\n#define SEGMENTS(F) {each}\n{text}"


class Guard:
    def __init__(self, gpu: Gpu):
        self.gpu = gpu
        self.word = gpu.allocate(_WORD_BYTES)
        self._areas: dict[str, GpuBuffer] = {}

    def area(self, name: str, nbytes: int) -> GpuBuffer:
        if name not in self._areas or self._areas[name].nbytes < nbytes:
            self._areas[name] = self.gpu.allocate(max(nbytes, 1))
        return self._areas[name]


class Verdict:
    """Queues the check of `costs` and `alarms`. If it fails, `state` is kept as it is now."""

    def __init__(
        self,
        guard: Guard,
        costs: Sequence[Storage],
        alarms: Sequence[Storage],
        state: Sequence[Storage],
    ):
        gpu = self._gpu = guard.gpu
        self._word = guard.word
        self._costs = len(costs)
        self._watched = [(x.shape, x.dtype, x.nbytes) for x in (*costs, *alarms)]
        self._state = [(x.shape, x.dtype, x.nbytes) for x in state]
        padded = (nbytes + -nbytes % _WORD_BYTES for _, _, nbytes in self._watched)
        *self._starts, self._end = itertools.accumulate(padded, initial=_WORD_BYTES)
        with gpu.ahead():
            self._record = guard.area("record", self._end)
            self._rescued = guard.area("rescued", sum(nbytes for _, _, nbytes in self._state))
            self._given = [gpu.buffer(x.for_reading()) for x in (*costs, *alarms, *state)]
            name = self._costs, *self._watched, None, *self._state
            buffers = [self._word, self._record, self._rescued, *self._given]
            gpu.queue.submit(Work(name, buffers, 0, len(self._watched) + 2, self._issue))

    def _issue(self, arena: Pointer) -> None:
        gpu, count = self._gpu, len(self._watched)
        word = gpu.array(self._word.pointer, 1, INT32)
        for index, (_, dtype, nbytes) in enumerate(self._watched):
            size = nbytes // dtype.itemsize
            places = self._given[index].pointer, self._record.pointer + self._starts[index]
            arrays = (gpu.array(place, size, dtype) for place in places)
            arguments = np.int64(size), np.int32(index >= self._costs), *arrays, word
            threads = min(size, _MOST_WATCH_THREADS)
            gpu.launch(gpu.function(source(dtype), "watch"), threads, arguments)
        segments = [
            (gpu.array(buffer.pointer, nbytes, _BYTE), np.int64(nbytes))
            for buffer, (_, _, nbytes) in zip(self._given[count:], self._state, strict=True)
        ]
        to = self._rescued.pointer
        for first in range(0, len(segments), _SEGMENTS):
            some = segments[first : first + _SEGMENTS]
            total = int(sum(nbytes for _, nbytes in some))
            some += [(None, np.int64(0))] * (_SEGMENTS - len(some))
            arguments = word, gpu.array(to, total, _BYTE), *itertools.chain(*some)
            gpu.launch(gpu.function(source(FLOAT32), "rescue"), _RESCUE_THREADS, arguments)
            to = to + total
        copy = gpu.array(self._record.pointer, 1, INT32)
        gpu.launch(gpu.function(source(FLOAT32), "seal"), 1, (word, copy))

    def send(self) -> None:
        """Launch all that is queued, and then the copy of the verdict to the host."""
        gpu = self._gpu
        with gpu.current():
            self._host, self._arrived = gpu.pinned(self._end), gpu.event()
            self._record.pointer.copy_to_host_async(self._host.ctypes.data, self._end, gpu.stream)
            self._arrived.record(gpu.stream)

    def receive(self) -> tuple[bool, list[Array]]:
        """Whether this step or an earlier one failed, and the values of the costs and alarms."""
        with self._gpu.ahead():
            self._arrived.synchronize()
        values = _unpacked(self._host, self._starts, self._watched)
        return bool(self._host[: INT32.itemsize].any()), values

    def recover(self) -> list[Array]:
        """For the first verdict that failed: the values of `state`. It clears the error word."""
        host = np.empty(self._rescued.nbytes, np.uint8)
        with self._gpu.current():
            self._gpu.fill(self._word.pointer, 0, _WORD_BYTES)
            self._rescued.download(host)
        starts = itertools.accumulate((nbytes for _, _, nbytes in self._state), initial=0)
        return _unpacked(host, list(starts), self._state)


def _unpacked(
    data: Array, starts: Sequence[int], forms: Sequence[tuple[tuple[int, ...], DType, int]]
) -> list[Array]:
    return [
        data[start : start + nbytes].copy().view(dtype).reshape(shape)
        for start, (shape, dtype, nbytes) in zip(starts, forms, strict=False)
    ]

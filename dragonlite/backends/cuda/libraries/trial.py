"""Tries library plans at their real size, on made-up data, against the plain kernel."""

from __future__ import annotations

import math

import numpy as np

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.libraries.plain import Plain
from dragonlite.backends.cuda.libraries.problems import Convolution, Problem, Routine, has_bias
from dragonlite.base.lazy import cached_property
from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array

_SAMPLES = 64
# As a share of the typical element. Direct engines are exact here; Winograd and FFT round.
_TOLERANCE = 0.03
_TIMED_RUNS = 3
_NAN_BYTE = 0xFF


class Trial:
    """Made-up operands for one problem, on which routines are checked and timed."""

    def __init__(self, gpu: Gpu, plain: Plain, problem: Problem):
        self._gpu, self._plain, self._problem = gpu, plain, problem
        self._pointers = [gpu.reserve(n * problem.dtype.itemsize) for n in problem.counts]
        self._arrays = list(map(plain.array, self._pointers, problem.counts))
        self._fill()
        total = problem.counts[-1]
        inner = np.random.default_rng(0).integers(total, size=_SAMPLES - 2)
        self._places = np.unique([0, *inner, total - 1]).astype(INT64)
        self._listed = self._on_gpu(self._places)
        self._samples = plain.array(gpu.reserve(self._places.nbytes), self._places.size)

    def _fill(self) -> None:
        for index, operand in enumerate(self._arrays[:-1]):
            self._plain.launch("scatter_digits", operand.size, np.int64(index << 40), operand)

    def _read(self, array: Array) -> Array:
        host = np.empty(array.size, array.dtype)
        self._gpu.copy_out(host, array.data)
        is_bits = host.dtype == np.uint16
        return host.view(self._problem.dtype).astype(np.float32) if is_bits else host

    def _on_gpu(self, places: Array) -> Array:
        listed: Array = self._gpu.array(self._gpu.reserve(places.nbytes), places.size, INT64)
        self._gpu.copy_in(listed.data, places)
        return listed

    def _with_channels_last(self, problem: Convolution) -> tuple[list[Pointer], Array]:
        """Copies of the two factors, and the sampled places, as the plain kernel wants them."""
        copies = [self._gpu.reserve(x.nbytes) for x in self._arrays[:2]]
        for role, old, new in zip(problem.roles, self._pointers, copies, strict=False):
            self._plain.move_channels(problem.shape(role), old, new, last=True)
        images, channels, *size = problem.shape(problem.roles[-1])
        image, channel, pixel = np.unravel_index(self._places, (images, channels, math.prod(size)))
        return copies, (image * math.prod(size) + pixel) * channels + channel

    @cached_property
    def _expected(self) -> Array:
        problem, operands, places, shares = self._problem, self._pointers[:-1], self._places, 1
        if isinstance(problem, Convolution):
            shares = problem.x[0] if problem.kind == "filter_grad" else 1
            if not problem.channels_last:
                operands, places = self._with_channels_last(problem)
        count = places.size * shares
        found = self._plain.array(self._gpu.reserve(count * problem.dtype.itemsize), count)
        listed = self._on_gpu(places)
        self._plain.solve(problem, operands, found, listed)
        values: Array = self._read(found).reshape(places.size, shares).sum(1)
        if has_bias(problem):
            bias = self._read(self._arrays[2])
            values = np.maximum(values + bias[places % bias.size], 0)
        return values

    def _nans_after(self, routine: Routine) -> int:
        gpu, result = self._gpu, self._arrays[-1]
        gpu.fill(result.data, _NAN_BYTE, result.nbytes)
        routine.run(self._pointers, gpu.reserve(routine.workspace_bytes))
        total = gpu.array(gpu.reserve(INT64.itemsize), 1, INT64)
        gpu.fill(total.data, 0, total.nbytes)
        self._plain.launch("count_nans", result.size, result, total)
        return int(self._read(total)[0])

    def check(self, routine: Routine) -> None:
        """Raises `LibraryError` unless the routine writes every element, and the samples agree."""
        expected = self._expected
        if missed := self._nans_after(routine):
            raise LibraryError(f"it left {missed} elements unwritten or NaN")
        self._plain.launch("pick", expected.size, self._listed, self._arrays[-1], self._samples)
        found = self._read(self._samples)
        worst = np.abs(found - expected).argmax()
        if abs(found[worst] - expected[worst]) > _TOLERANCE * math.sqrt(self._problem.terms):
            raise LibraryError(
                f"element {self._places[worst]} is {found[worst]:g}, "
                f"where the plain kernel gives {expected[worst]:g}"
            )

    def keeps_nans(self, routine: Routine) -> bool:
        """Whether a fused ReLU passes NaN on. If not, it would hide a run that has diverged."""
        bias = self._arrays[2]
        self._gpu.fill(bias.data, _NAN_BYTE, bias.nbytes)
        try:
            return self._nans_after(routine) == self._problem.counts[-1]
        finally:
            self._fill()

    def milliseconds(self, routine: Routine) -> float:
        cuda, stream = self._gpu.cupy.cuda, self._gpu.stream
        workspace, start = self._gpu.reserve(routine.workspace_bytes), stream.record()
        for _ in range(_TIMED_RUNS):
            routine.run(self._pointers, workspace)
        end = stream.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / _TIMED_RUNS

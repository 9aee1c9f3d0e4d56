"""How each group of a plan is launched: as a kernel of ours, or as a library call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.libraries.problems import Convolution, Problem, Product, Routine
from dragonlite.backends.cuda.lowering import LibraryConvolution, LibraryProduct
from dragonlite.backends.cuda.printer import BLOCK_THREADS
from dragonlite.backends.cuda.settings import Settings
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.lowered import channels_last
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.dtypes import BOOL
from dragonlite.core.narrow import BFLOAT16
from dragonlite.core.sizes import Sizes
from dragonlite.graph.op import NARROW_PRECISIONS
from dragonlite.graph.primitives.activation import Relu
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad
from dragonlite.graph.primitives.elementwise import Add
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.operand import address_of
from dragonlite.kernels.values import Value

#: The last buffer, at the arena's end: a library's result on its way to an epilogue, and workspace.
SCRATCH = -1
#: What cudaMalloc gives, and so the most that a library can ask for.
LIBRARY_ALIGNMENT = 256
# Threads loop over the tasks beyond this many.
_MOST_THREADS = BLOCK_THREADS << 16
_VECTOR_BYTES = 16


class Launch(NamedTuple):
    #: Takes a pointer for each buffer, and the step of the group's loop.
    issue: Callable[[Sequence[Pointer], int], None]
    scratch_bytes: int = 0


class _Place(NamedTuple):
    """An `Address` in numbers."""

    address: Address
    offset: int
    per_step: int
    nbytes: int

    @classmethod
    def of(cls, x: Address, sizes: Sizes) -> _Place:
        return cls(x, sizes(x.offset), sizes(x.per_step), sizes(x.nbytes))

    def start(self, step: int) -> int:
        return min(self.offset + step * self.per_step, self.nbytes)

    def pointer(self, buffers: Sequence[Pointer], step: int) -> Pointer:
        return buffers[self.address.buffer] + self.start(step)

    def array(self, gpu: Gpu, buffers: Sequence[Pointer], step: int) -> Any:
        dtype = np.dtype(np.uint8) if self.address.dtype == BOOL else self.address.dtype
        count = (self.nbytes - self.start(step)) // dtype.itemsize
        return gpu.array(self.pointer(buffers, step), count, dtype)


class KernelStep:
    def __init__(self, gpu: Gpu, function: Any, kernel: Kernel):
        self._gpu, self._function = gpu, function
        self._tasks, self._arguments = kernel.tasks, kernel.arguments

    def bind(self, sizes: Sizes, settings: Settings) -> Launch:
        gpu, count = self._gpu, sizes(self._tasks)
        # CuPy checks nothing, so every number is given its exact type.
        bound = [
            _Place.of(x, sizes) if isinstance(x, Address) else np.int64(sizes(x))
            for x in (count, *self._arguments)
        ]

        def issue(buffers: Sequence[Pointer], step: int) -> None:
            values = [x.array(gpu, buffers, step) if isinstance(x, _Place) else x for x in bound]
            gpu.launch(self._function, min(count, _MOST_THREADS), values)

        return Launch(issue)


def calls_library(group: Group) -> bool:
    anchor = group.anchor
    return anchor is not None and isinstance(anchor.op, LibraryProduct | LibraryConvolution)


def _in_scratch(anchor: Tensor) -> Address:
    return Address(SCRATCH, 0, nbytes(anchor), anchor.dtype)


def library_result(body: Body, place: Place) -> Value:
    """For an epilogue: what the library has left for the group's anchor."""
    anchor = body.group.anchor
    assert anchor is not None
    return body.k.pointer(_in_scratch(anchor))[body.operand(anchor).offset(body.index(place))]


@dataclass(frozen=True)
class LibraryStep:
    libraries: Libraries
    plan: Plan
    group: Group
    #: The rest of the group, if there is any.
    epilogue: KernelStep | None

    def bind(self, sizes: Sizes, settings: Settings) -> Launch:
        anchor = self.group.anchor
        assert anchor is not None and isinstance(anchor.op, LibraryProduct | LibraryConvolution)
        if (precision := anchor.op.op.precision) and precision not in NARROW_PRECISIONS:
            settings = replace(settings, precision=precision)
        if anchor.dtype == BFLOAT16:  # the setting that allows tensor cores
            settings = replace(settings, precision="tf32")
        operands = [self._place(x, sizes) for x in anchor.inputs]
        if (bias := self._bias_before_relu(anchor)) is not None:
            places = [*operands, *(self._place(x, sizes) for x in (bias, *self.group.stored))]
            problem = _problem(anchor, sizes, places)
            assert isinstance(problem, Convolution)
            if fused := self.libraries.fused(replace(problem, bias_relu=True), settings):
                return _call(fused, places, 0, None)
        if self.epilogue is None:
            result, taken, epilogue = self._place(anchor, sizes), 0, None
        else:
            result = _Place.of(_in_scratch(anchor), sizes)
            taken = result.nbytes + -result.nbytes % LIBRARY_ALIGNMENT
            epilogue = self.epilogue.bind(sizes, settings)
        places = [*operands, result]
        routine = self.libraries.routine(_problem(anchor, sizes, places), settings)
        return _call(routine, places, taken, epilogue)

    def _place(self, x: Tensor, sizes: Sizes) -> _Place:
        return _Place.of(address_of(x, self.plan, self.group.loop), sizes)

    def _bias_before_relu(self, anchor: Tensor) -> Tensor | None:
        """The bias, if the group is relu(convolution + bias) and stores nothing else."""
        group, layout = self.group, self.plan.layout
        forward = isinstance(anchor.op, LibraryConvolution) and isinstance(anchor.op.op, Conv)
        if (
            not forward
            or anchor.dtype == BFLOAT16
            or len(group.nodes) != 3
            or group.stored != group.nodes[2:]
        ):
            return None
        _, total, y = group.nodes
        others = [x for x in total.inputs if x is not anchor]
        if not (isinstance(total.op, Add) and len(others) == 1 and y.op == Relu(0.0)):
            return None
        view = layout[others[0]]
        by_channel = all(view.strides[axis] == int(axis == 1) for axis in view.long_axes)
        dense = y.inputs[0] is total and layout[y].is_dense(channels_last(y.ndim))
        return others[0] if view.in_memory and by_channel and dense else None


def _call(
    routine: Routine, places: Sequence[_Place], taken: int, epilogue: Launch | None
) -> Launch:
    def issue(buffers: Sequence[Pointer], step: int) -> None:
        routine.run([x.pointer(buffers, step) for x in places], buffers[SCRATCH] + taken)
        if epilogue:
            epilogue.issue(buffers, step)

    return Launch(issue, taken + routine.workspace_bytes)


def _problem(anchor: Tensor, sizes: Sizes, places: Sequence[_Place]) -> Problem:
    a, b, result = (sizes.shape(x.shape) for x in (*anchor.inputs, anchor))
    if isinstance(anchor.op, LibraryProduct):
        stack = math.prod(a[:-2])
        return Product(anchor.dtype, stack, a[-2], b[-1], a[-1], anchor.op.transposed)
    assert isinstance(anchor.op, LibraryConvolution)
    op = anchor.op.op
    window = sizes.shape(op.window.stride), sizes.shape(op.window.pad), op.window.dilation
    alignment = math.gcd(_VECTOR_BYTES, *(n for x in places for n in (x.offset, x.per_step)))
    if isinstance(op, Conv):
        return Convolution(anchor.dtype, "forward", a, b, result, *window, alignment)
    if isinstance(op, ConvDataGrad):
        return Convolution(anchor.dtype, "data_grad", result, b, a, *window, alignment)
    return Convolution(anchor.dtype, "filter_grad", a, result, b, *window, alignment)

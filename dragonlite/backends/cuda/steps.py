"""How each group of a plan is launched: as a kernel of ours, or as a library call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dragonlite.backends.cuda.attention import TiledAttention
from dragonlite.backends.cuda.buffers import WORKSPACE
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.libraries.problems import (
    Convolution,
    Ints,
    Pass,
    PlainAttention,
    Product,
    Routine,
)
from dragonlite.backends.cuda.library_ops import (
    LibraryConvolution,
    LibraryProduct,
    bias_before_relu,
    calls_library,
)
from dragonlite.backends.cuda.settings import Settings
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.plan import Plan
from dragonlite.core.dtypes import BOOL
from dragonlite.core.sizes import Sizes
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.operand import address_of

# Threads loop over the tasks beyond this many.
_MOST_THREADS = BLOCK_THREADS << 16
_VECTOR_BYTES = 16


class Launch(NamedTuple):
    """A step with its sizes known."""

    #: Takes a pointer for each buffer, and the step of the group's loop.
    issue: Callable[[Sequence[Pointer], int], None]
    #: For each buffer that it touches, how many bytes that must have.
    needs: Mapping[int, int]


class _BoundAddress(NamedTuple):
    """An `Address`, with its formulas evaluated for one size."""

    address: Address
    offset: int
    per_step: int
    nbytes: int

    @classmethod
    def of(cls, x: Address, sizes: Sizes) -> _BoundAddress:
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
    """A compiled kernel of ours."""

    def __init__(self, gpu: Gpu, function: Any, kernel: Kernel):
        self._gpu, self._function = gpu, function
        self._tasks, self._arguments = kernel.tasks, kernel.arguments

    def bind(self, sizes: Sizes, settings: Settings) -> Launch:
        gpu, count = self._gpu, sizes(self._tasks)
        # CuPy checks nothing, so every number is given its exact type.
        bound = [
            _BoundAddress.of(x, sizes) if isinstance(x, Address) else np.int64(sizes(x))
            for x in (count, *self._arguments)
        ]

        def issue(buffers: Sequence[Pointer], step: int) -> None:
            values = [
                x.array(gpu, buffers, step) if isinstance(x, _BoundAddress) else x for x in bound
            ]
            gpu.launch(self._function, min(count, _MOST_THREADS), values)

        return Launch(issue, _needs([x for x in bound if isinstance(x, _BoundAddress)]))


def _needs(places: Sequence[_BoundAddress]) -> dict[int, int]:
    return {x.address.buffer: x.nbytes for x in sorted(places, key=lambda x: x.nbytes)}


@dataclass(frozen=True)
class LibraryStep:
    """A product or a convolution, which may have a bias and a ReLU."""

    libraries: Libraries
    plan: Plan
    group: Group
    #: Applies the bias and the ReLU in place, where cuDNN cannot.
    epilogue: KernelStep | None

    def bind(self, sizes: Sizes, settings: Settings) -> Launch:
        anchor, (result,) = self.group.anchor, self.group.stored
        assert anchor is not None and isinstance(anchor.op, LibraryProduct | LibraryConvolution)
        settings = settings.for_operator(anchor.op.op.precision)
        if (bias := bias_before_relu(self.group, self.plan.layout)) is not None:
            places = _places([*anchor.inputs, bias, result], self.plan, self.group, sizes)
            problem = _problem(anchor, sizes, places)
            assert isinstance(problem, Convolution)
            if fused := self.libraries.fused(replace(problem, bias_relu=True), settings):
                return _call(fused, places)
        places = _places([*anchor.inputs, result], self.plan, self.group, sizes)
        call = _call(self.libraries.routine(_problem(anchor, sizes, places), settings), places)
        if self.epilogue is None:
            return call
        epilogue = self.epilogue.bind(sizes, settings)

        def issue(buffers: Sequence[Pointer], step: int) -> None:
            call.issue(buffers, step)
            epilogue.issue(buffers, step)

        return Launch(issue, {**call.needs, **epilogue.needs})


@dataclass(frozen=True)
class AttentionStep:
    """Attention in 16 bits: cuDNN's, if it has a plan that passes the trial, and else our own."""

    libraries: Libraries
    plan: Plan
    group: Group
    own: KernelStep

    def bind(self, sizes: Sizes, settings: Settings) -> Launch:
        (y,) = self.group.nodes
        q, k, v = y.inputs[:3]
        places = _places([q, k, v, y], self.plan, self.group, sizes)
        batch, heads, queries, width = sizes.shape(q.shape)
        keys, value_width = sizes.shape(v.shape[2:])
        problem = PlainAttention(
            y.dtype, batch, heads, queries, keys, width, value_width, _alignment(places)
        )
        routine = self.libraries.fused(problem, settings)
        return _call(routine, places) if routine else self.own.bind(sizes, settings)


GroupStep: TypeAlias = KernelStep | LibraryStep | AttentionStep


def steps_of(
    libraries: Libraries, plan: Plan, group: Group, own: Sequence[KernelStep]
) -> Sequence[GroupStep]:
    """What launches `group`, given the kernels that were compiled for it."""
    if calls_library(group):
        return [LibraryStep(libraries, plan, group, own[0] if own else None)]
    op = None if group.anchor is None else group.anchor.op
    if isinstance(op, TiledAttention) and op.suits_cudnn:
        return [AttentionStep(libraries, plan, group, own[0])]
    return own


def _places(
    tensors: Sequence[Tensor], plan: Plan, group: Group, sizes: Sizes
) -> list[_BoundAddress]:
    return [_BoundAddress.of(address_of(x, plan, group.loop), sizes) for x in tensors]


def _alignment(places: Sequence[_BoundAddress]) -> int:
    return math.gcd(_VECTOR_BYTES, *(n for x in places for n in (x.offset, x.per_step)))


def _call(routine: Routine, places: Sequence[_BoundAddress]) -> Launch:
    def issue(buffers: Sequence[Pointer], step: int) -> None:
        routine.run([x.pointer(buffers, step) for x in places], buffers[WORKSPACE])

    return Launch(issue, _needs(places) | {WORKSPACE: routine.workspace_bytes})


def _problem(
    anchor: Tensor, sizes: Sizes, places: Sequence[_BoundAddress]
) -> Product | Convolution:
    a, b, result = (sizes.shape(x.shape) for x in (*anchor.inputs, anchor))
    if isinstance(anchor.op, LibraryProduct):
        stack = math.prod(a[:-2])
        return Product(anchor.dtype, stack, a[-2], b[-1], a[-1], anchor.op.transposed)
    assert isinstance(anchor.op, LibraryConvolution)
    op, channels_last = anchor.op.op, anchor.op.channels_last
    window = sizes.shape(op.window.stride), sizes.shape(op.window.pad), op.window.dilation

    def of_pass(kind: Pass, x: Ints, w: Ints, y: Ints) -> Convolution:
        alignment = _alignment(places)
        return Convolution(anchor.dtype, kind, x, w, y, *window, alignment, False, channels_last)

    if isinstance(op, Conv):
        return of_pass("forward", a, b, result)
    if isinstance(op, ConvDataGrad):
        return of_pass("data_grad", result, b, a)
    return of_pass("filter_grad", a, result, b)

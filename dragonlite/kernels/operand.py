"""A tensor as a kernel sees it: elements to read and write by index, whatever the strides."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.base.lazy import cached_property
from dragonlite.compiler.lowered import Loop
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.dtypes import TRAITS
from dragonlite.core.sizes import example, linear_in
from dragonlite.graph.primitives.views import Arange, Full
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Address, Kernel, Pointer
from dragonlite.kernels.values import Index, Value, select

# A tensor of so many elements has left a CPU's own caches by the time that it is used.
_UNCACHED = 1 << 19


def _depth(term: Index) -> tuple[bool, int]:
    return (term.vector, term.instruction.block.depth) if isinstance(term, Value) else (False, -1)


def address_of(x: Tensor, plan: Plan, loop: Loop | None) -> Address:
    """Where the first element of `x` lies in the plan's memory, at each step of `loop`."""
    view = plan.layout[x]
    offset = view.offset * x.dtype.itemsize
    offset, per_step = linear_in(loop.led(offset), loop.index) if loop else (offset, 0)
    return Address(plan.buffers[view.base], offset, nbytes(view.base), x.dtype, per_step)


class Operand:
    """A tensor in a kernel. `x[index]` loads or stores the element, or vector, at that index."""

    def __init__(self, k: Kernel, plan: Plan, node: Tensor, loop: Loop | None):
        self._kernel = k
        self._plan = plan
        self._node = node
        self._loop = loop
        self._view = plan.layout[node]
        self.shape = node.shape
        self.size = node.size
        #: An axis of size 1 has stride 0, whatever its view says. So offsets may be added up in
        #: parts, even if one part's index lies outside the axis.
        self.strides = tuple(
            0 if dim == 1 else stride
            for dim, stride in zip(self._view.shape, self._view.strides, strict=True)
        )
        #: The type of the values that it gives, which may be wider than the tensor's own.
        self.dtype = TRAITS[node.dtype].compute
        self.stored_dtype = node.dtype
        #: Whether prefetching pays. A CPU's own guesses run too little ahead in a large tensor.
        self.streams = not k.processor.is_gpu and example(node.size) >= _UNCACHED
        self.streams &= self._view.base in plan.buffers and not self._view.repeats

    @cached_property
    def pointer(self) -> Pointer:
        """A pointer to the element whose indices are all 0."""
        return self._kernel.pointer(address_of(self._node, self._plan, self._loop))

    def offset(self, index: Sequence[Index]) -> Index:
        """The distance in elements from `pointer` to the element at `index`."""
        terms = [i * stride for i, stride in zip(index, self.strides, strict=True) if stride != 0]
        total: Index = 0
        for term in sorted(terms, key=_depth):  # outer loops first, so their part is hoisted
            total = total + term
        return total

    def __getitem__(self, index: Sequence[Index]) -> Value:
        match self._view.base.op:
            case Full(value):
                return self._kernel.value(value, self._node.dtype).astype(self.dtype)
            case Arange():
                return self._kernel.value(self.offset(index) + self._view.offset)
        return self.pointer[self.offset(index)]

    def in_lanes(self, index: Sequence[Index], lanes: Value) -> Value:
        """The elements at `index`, with 0 where `lanes` is false. There it may be out of range."""
        offset = self.offset(index)
        if self._view.in_memory and isinstance(offset, Value) and offset.vector:
            return self.pointer.in_lanes(offset, lanes)
        return select(lanes, self[index], 0)

    def __setitem__(self, index: Sequence[Index], value: Value) -> None:
        self.pointer[self.offset(index)] = value

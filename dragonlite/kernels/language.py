"""Control flow and memory for kernels.

A kernel is a Python function that runs once, on a `Kernel`. Python's own loops unroll;
`for i in k.loop(n)` is a loop in the generated code. The kernel is called once for each task.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32, INT64, TRAITS, DType
from dragonlite.core.sizes import Dim, Size, round_up
from dragonlite.kernels.ir import Block, Instruction
from dragonlite.kernels.values import Index, Number, Tracer, Value, ramp, select


@dataclass(frozen=True)
class Processor:
    """The facts about a CPU or a GPU that the kernels which serve both need."""

    #: Elements in a vector. A GPU thread has one.
    lanes: int
    #: Elements that make a task worth handing out.
    grain: int
    #: The most shares that a reduction is split into.
    shares: int
    #: A GPU has fast functions of its own, such as exp, and no prefetches.
    is_gpu: bool
    #: Whether one instruction rounds a vector to bfloat16.
    has_bfloat16: bool = False
    #: How many neighbouring tasks run together, and can exchange values and wait for each other.
    block: int = 1


@dataclass(frozen=True)
class Address:
    """A kernel argument: `offset` bytes into one of the plan's buffers, which holds `nbytes`."""

    buffer: int
    offset: Dim
    nbytes: Dim
    dtype: DType
    #: What each step of the kernel's loop adds to `offset`.
    per_step: Dim = 0


class Kernel(Tracer):
    """The tracer that a kernel's Python function is given: its tasks, loops and memory."""

    def __init__(self, processor: Processor):
        super().__init__()
        self.processor = processor
        self.task = self.pure("task", (), INT64)
        #: How many tasks there are; the kernel's author sets it.
        self.tasks: Dim = 1
        self.scratch_bytes: Dim = 0
        #: On a GPU, whether one block may take all the registers of a multiprocessor.
        self.needs_all_registers = False
        #: How many leading lanes loads and stores touch.
        self.active: Value | int = processor.lanes

    def split_tasks(self, *counts: Dim) -> list[Index]:
        """Make one task for each index into `counts`, and return this task's index."""
        index: list[Index] = []
        rest = self.task
        for position, count in reversed(list(enumerate(counts))):
            self.tasks = self.tasks * count
            index.insert(0, 0 if count == 1 else rest % count if position else rest)
            rest = rest // count
        return index

    def pointer(self, address: Address) -> Pointer:
        """A pointer to the tensor at `address`, which becomes an argument of the kernel."""
        traits = TRAITS[address.dtype]
        return Pointer(self, self.parameter(address, traits.storage, pointer=True), traits.compute)

    def scratch(self, count: Dim, dtype: DType = FLOAT32) -> Pointer:
        """Memory for `count` elements that is this task's own. A whole vector fits at any index."""
        base = self.pure("scratch", (), TRAITS[dtype].storage, pointer=True)
        start = self.scratch_bytes // dtype.itemsize
        self.scratch_bytes += round_up((count + self.processor.lanes) * dtype.itemsize, 64)
        return Pointer(self, base, TRAITS[dtype].compute, roomy=True) + start

    def shared(self, count: int) -> Pointer:
        """Memory for `count` floats that the tasks of a GPU's block have in common."""
        array = Instruction("shared", (), FLOAT32, self.root, pointer=True, detail=count)
        self.root.instructions.append(array)
        return Pointer(self, Value(self, array), FLOAT32)

    def variable(self, initial: Value) -> LocalVariable:
        cell = Instruction("variable", (), initial.dtype, self.root, initial.vector)
        self.root.instructions.append(cell)
        variable = LocalVariable(self, Value(self, cell))
        variable.set(initial)
        return variable

    def across(self, first: Index = 0) -> Value:
        """The vector first, first + 1, ..., or just `first` where there is one lane."""
        return ramp(self, first, 1) if self.processor.lanes > 1 else self.value(first)

    def bit_length(self, size: Dim) -> Index:
        """`int.bit_length` of a size. For a symbolic one it is computed once, outside all loops."""
        if isinstance(size, int):
            return size.bit_length()
        rest, bits = self.value(size), self.value(0)
        for shift in (32, 16, 8, 4, 2, 1):
            is_longer = rest >> shift > 0
            rest, bits = select(is_longer, rest >> shift, rest), bits + select(is_longer, shift, 0)
        return bits + rest

    def first_lane(self, index: Value) -> Value:
        spacing = index.as_ramp()
        return spacing[0] if spacing else self.lane(index, 0)

    def active_mask(self) -> tuple[Value, ...]:
        """The mask argument of a vector load or store; none if every lane is active."""
        if isinstance(self.active, int) and self.active == self.processor.lanes:
            return ()
        return (self.pure("mask", (self.value(self.active),), BOOL, True),)

    def lane(self, vector: Value, lane: int) -> Value:
        return self.pure("lane", (vector,), vector.dtype, detail=lane) if vector.vector else vector

    def any(self, condition: Value) -> Value:
        """Whether `condition` holds in any lane, active or not."""
        return self.pure("any", (condition,), BOOL) if condition.vector else condition

    def shuffle(self, a: Value, b: Value, pattern: Sequence[int]) -> Value:
        """Lanes picked from `a` followed by `b`."""
        return self.pure("shuffle", (a, b), a.dtype, True, detail=tuple(pattern))

    def barrier(self) -> None:
        """Wait for the other tasks of the block, whose stores are then visible."""
        if self.processor.block > 1:
            self.here("barrier", (), BOOL)

    @contextmanager
    def _nested(self) -> Iterator[Block]:
        outer, self.block = self.block, Block(self.block.depth + 1)
        yield self.block
        self.block = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the code of a `with` block only if the scalar `condition` holds."""
        assert not condition.vector
        with self._nested() as body:
            yield
        self.here("when", (condition,), BOOL, detail=body)

    def loop(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
        """A loop in the generated code, with the arguments of `range`. The step is positive."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        bounds = self.value(start), self.value(stop), self.value(step)
        with self._nested() as body:
            yield self.here("index", (), INT64)
        self.here("loop", bounds, INT64, detail=body)

    def unrolled(self, count: Index, factor: int) -> Iterator[Index]:
        """A loop from 0 to `count`, with `factor` copies of the body in each iteration."""
        whole = count // factor * factor
        for first in self.loop(0, whole, factor):
            for offset in range(factor):
                yield first + offset
        yield from (
            range(whole, count)
            if isinstance(count, int) and isinstance(whole, int)
            else self.loop(whole, count)
        )

    def vectors(self, count: Index) -> Iterator[Value]:
        """A loop from 0 to `count`, a vector of indices at a time. Spare lanes are inactive."""
        lanes = self.processor.lanes
        whole = count // lanes * lanes
        for first in self.loop(0, whole, lanes):
            yield self.across(first)
        rest = count - whole
        if lanes == 1 or (isinstance(rest, int) and not rest):
            return
        self.active = self.value(rest) if isinstance(rest, Size) else rest
        if isinstance(self.active, int):
            yield self.across(whole)
        else:
            with self.when(self.active > 0):
                yield self.across(whole)
        self.active = lanes


@dataclass(frozen=True)
class LocalVariable:
    """A mutable value in a kernel, such as a sum that a loop adds to."""

    kernel: Kernel
    cell: Value

    def get(self) -> Value:
        return self.kernel.here("get", (self.cell,), self.cell.dtype, self.cell.vector)

    def set(self, number: Number) -> None:
        value = self.kernel.value(number, self.cell.dtype)
        assert value.dtype == self.cell.dtype and (self.cell.vector or not value.vector)
        value = value.spread() if self.cell.vector else value
        self.kernel.here("set", (self.cell, value), value.dtype, value.vector)


@dataclass(frozen=True)
class Pointer:
    """An address in a kernel. `p[i]` loads or stores an element, or one in each lane of `i`."""

    kernel: Kernel
    #: Its dtype is that of the elements in memory.
    address: Value
    #: The type of the values: a load widens to it, and a store narrows from it.
    dtype: DType
    #: Whether inactive lanes may be touched too, which is faster.
    roomy: bool = False

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        args = self.address, self.kernel.value(offset)
        return self._moved("offset", args)

    def view(self, dtype: DType) -> Pointer:
        """The same address, for elements of another dtype. Only the CPU has this."""
        address = self.kernel.pure("bitcast", (self.address,), TRAITS[dtype].storage, pointer=True)
        return Pointer(self.kernel, address, TRAITS[dtype].compute)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """`other` if `condition` holds, else this pointer."""
        return self._moved("select", (condition, other.address, self.address))

    def _moved(self, op: str, args: tuple[Value, ...]) -> Pointer:
        address = self.kernel.pure(op, args, self.address.dtype, pointer=True)
        return Pointer(self.kernel, address, self.dtype, self.roomy)

    def __getitem__(self, index: Index) -> Value:
        return self._load(index).astype(self.dtype)

    def prefetch(self, to_write: bool = False) -> None:
        """Prefetch the cache line at this address. Any will do, since a prefetch never faults."""
        self.kernel.here("prefetch", (self.address,), self.address.dtype, detail=to_write)

    def in_lanes(self, index: Value, lanes: Value) -> Value:
        """A vector load that gives 0, and touches no memory, where `lanes` is false."""
        k, dtype = self.kernel, self.address.dtype
        for active in k.active_mask():
            lanes = lanes & active
        spacing = index.as_ramp()
        if spacing and isinstance(spacing[1], int) and spacing[1] == 1:
            loaded = k.here("load", ((self + spacing[0]).address, lanes), dtype, True)
        else:
            loaded = k.here("gather", (self.address, index, lanes), dtype, True)
        return loaded.astype(self.dtype)

    def _load(self, index: Index) -> Value:
        k, dtype = self.kernel, self.address.dtype
        if not isinstance(index, Value) or not index.vector:
            return k.here("load", ((self + index).address,), dtype)
        if spacing := index.as_ramp():
            first, step = self + spacing[0], spacing[1]
            if isinstance(step, int) and step == 1:
                return k.here("load", (first.address, *self._mask()), dtype, True)
            if isinstance(k.active, int):  # scalar loads beat the gather instruction
                parts = tuple(first._load(step * lane) for lane in range(k.active))
                return k.pure("pack", parts, dtype, True)
        return k.here("gather", (self.address, index, *k.active_mask()), dtype, True)

    def __setitem__(self, index: Index, number: Number) -> None:
        k, dtype = self.kernel, self.address.dtype
        value = k.value(number, self.dtype).astype(dtype)
        if not isinstance(index, Value) or not index.vector:
            # A vector comes here along an axis of size 1, where only its first lane counts.
            k.here("store", ((self + index).address, k.lane(value, 0)), dtype)
            return
        if spacing := index.as_ramp():
            first, step = self + spacing[0], spacing[1]
            if isinstance(step, int) and step == 1:
                k.here("store", (first.address, value.spread(), *self._mask()), dtype, True)
                return
            if isinstance(k.active, int):
                for lane in range(k.active):
                    first[step * lane] = k.lane(value, lane)
                return
        k.here("scatter", (self.address, index, value.spread(), *k.active_mask()), dtype, True)

    def _mask(self) -> tuple[Value, ...]:
        return () if self.roomy else self.kernel.active_mask()


def in_active_lanes(k: Kernel, value: Value, otherwise: Number) -> Value:
    """`value` in the active lanes, and `otherwise` in the spare lanes of a loop's last vector."""
    mask = k.active_mask()
    return select(mask[0], value, otherwise) if mask else value

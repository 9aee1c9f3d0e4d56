"""Prints a traced kernel as LLVM IR: `void kernel(i64* arguments, i64 task, void* scratch)`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from dragonlite.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
    Kind,
    is_float,
    is_signed,
    kind_of,
)
from dragonlite.core.narrow import BFLOAT16, INT8, INT16, UINT16
from dragonlite.errors import DTypeError
from dragonlite.kernels.ir import Block, Instruction, live_instructions
from dragonlite.kernels.language import Kernel

KERNEL_NAME = "KERNEL"

# By the kind of the operands: float, signed, unsigned. Division of integers is for indices.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "udiv", "udiv"),
    "quot": ("", "sdiv", "udiv"),
    "rem": ("frem", "urem", "urem"),
    "and": ("and",) * 3,
    "or": ("or",) * 3,
    "xor": ("xor",) * 3,
    "shl": ("shl",) * 3,
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_COLUMNS: dict[Kind, int] = {"float": 0, "signed": 1, "unsigned": 2, "bool": 2}


class LlvmType(NamedTuple):
    """How LLVM IR writes the scalar type of one dtype."""

    name: str
    #: How the type is spelled in the name of an overloaded intrinsic.
    suffix: str
    bits: int


LLVM_TYPES = {
    FLOAT32: LlvmType("float", "f32", 32),
    FLOAT64: LlvmType("double", "f64", 64),
    INT32: LlvmType("i32", "i32", 32),
    INT64: LlvmType("i64", "i64", 64),
    UINT8: LlvmType("i8", "i8", 8),
    UINT32: LlvmType("i32", "i32", 32),
    BOOL: LlvmType("i1", "i1", 1),
    INT8: LlvmType("i8", "i8", 8),
    INT16: LlvmType("i16", "i16", 16),
    UINT16: LlvmType("i16", "i16", 16),
    # It is only ever moved or converted. With its own type, LLVM would call a library to do that.
    BFLOAT16: LlvmType("i16", "i16", 16),
}
_ELEMENT_BITS = {"i8": 8, "i16": 16, "bfloat": 16, "i32": 32}


def _llvm_type(dtype: DType) -> LlvmType:
    try:
        return LLVM_TYPES[dtype]
    except KeyError:
        message = f"the CPU has no kernels for {dtype}"
        raise DTypeError(message, fix="convert it with astype") from None


def _list(kind: str, items: Iterable[object]) -> str:
    return "<" + ", ".join(f"{kind} {item}" for item in items) + ">"


def print_kernel(kernel: Kernel) -> str:
    return _Printer(kernel).text()


class _Printer:
    """Prints one kernel. Each kind of instruction has a method, which returns its result's name."""

    def __init__(self, kernel: Kernel):
        self._kernel = kernel
        self._lanes = kernel.processor.lanes
        self._live = live_instructions(kernel.root)
        self._names: dict[Instruction, str] = {}
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._label = "entry"

    def text(self) -> str:
        self._block(self._kernel.root)
        # Without the width, LLVM splits 512-bit vectors in two on some processors.
        attributes = f'nounwind "min-legal-vector-width"="{32 * self._lanes}"'
        header = (
            f"define void @{KERNEL_NAME}(ptr %arguments, i64 %task, ptr %scratch) {attributes} {{"
        )
        return "\n".join([header, "entry:", *self._lines, "ret void", "}", *self._declarations])

    def _block(self, block: Block) -> None:
        for instruction in block.instructions:
            if instruction in self._live and instruction not in self._names:
                method = "binary" if instruction.op in _BINARY else instruction.op
                self._names[instruction] = getattr(self, f"_{method}")(
                    instruction, *instruction.args
                )

    def _emit(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {text}")
        return name

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def _wide(self, element: str) -> str:
        return f"<{self._lanes} x {element}>"

    def _type(self, value: Instruction) -> str:
        if value.pointer:
            return "ptr"
        element = _llvm_type(value.dtype).name
        return self._wide(element) if value.vector else element

    def _typed(self, *values: Instruction) -> str:
        return ", ".join([f"{self._type(value)} {self._names[value]}" for value in values])

    def _suffix(self, value: Instruction) -> str:
        scalar = _llvm_type(value.dtype).suffix
        return f"v{self._lanes}{scalar}" if value.vector else scalar

    def _invoke(self, name: str, result: str, *args: tuple[str, str]) -> str:
        self._declarations[f"declare {result} @llvm.{name}({', '.join(t for t, _ in args)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self._emit(call)
        self._lines.append(call)
        return ""

    def _pair(self, value: Instruction) -> tuple[str, str]:
        return self._type(value), self._names[value]

    def _spread(self, element: str, name: str) -> str:
        wide = self._wide(element)
        one = self._emit(f"insertelement {wide} poison, {element} {name}, i32 0")
        return self._emit(
            f"shufflevector {wide} {one}, {wide} poison, {self._wide('i32')} zeroinitializer"
        )

    def _constant(self, value: Instruction) -> str:
        if is_float(value.dtype):
            return "0x" + struct.pack(">d", value.detail).hex()
        return str(int(value.detail))

    def _parameter(self, value: Instruction) -> str:
        slot = self._emit(f"getelementptr i64, ptr %arguments, i64 {value.detail}")
        return self._emit(f"load {self._type(value)}, ptr {slot}")

    def _task(self, value: Instruction) -> str:
        return "%task"

    def _scratch(self, value: Instruction) -> str:
        return "%scratch"

    def _binary(self, value: Instruction, a: Instruction, b: Instruction) -> str:
        operation = _BINARY[value.op][_COLUMNS[kind_of(a.dtype)]]
        return self._emit(f"{operation} {self._typed(a)}, {self._names[b]}")

    def _neg(self, value: Instruction, x: Instruction) -> str:
        return self._emit(f"fneg {self._typed(x)}")

    def _select(self, value: Instruction, *args: Instruction) -> str:
        return self._emit(f"select {self._typed(*args)}")

    def _fma(self, value: Instruction, *args: Instruction) -> str:
        name = f"fmuladd.{self._suffix(value)}"
        return self._invoke(name, self._type(value), *map(self._pair, args))

    def _intrinsic(self, value: Instruction, *args: Instruction) -> str:
        name, element = value.detail
        kind = f"<{32 * self._lanes // _ELEMENT_BITS[element]} x {element}>"
        registers = (
            (kind, self._emit(f"bitcast {self._register(x)} to {kind}")) for x in args[-2:]
        )
        return self._invoke(name, self._type(value), *map(self._pair, args[:-2]), *registers)

    def _register(self, x: Instruction) -> str:
        """A vector with its type; or if it fills two registers, its first half."""
        if x.dtype.itemsize == 4:
            return self._typed(x)
        half = self._lanes // 2
        pattern = f"<{half} x i32> {_list('i32', range(half))}"
        return f"<{half} x i64> " + self._emit(f"shufflevector {self._typed(x, x)}, {pattern}")

    def _call(self, value: Instruction, x: Instruction) -> str:
        name = f"{value.detail}.{self._suffix(value)}"
        return self._invoke(name, self._type(value), self._pair(x))

    def _cast(self, value: Instruction, x: Instruction) -> str:
        old, new = x.dtype, value.dtype
        if BFLOAT16 in (old, new):
            assert FLOAT32 in (old, new)
            return self._to_bfloat16(x) if new == BFLOAT16 else self._from_bfloat16(x)
        growth = _llvm_type(new).bits - _llvm_type(old).bits
        if is_float(old) and not is_float(new):
            operation = "fptosi" if is_signed(new) else "fptoui"
            name = f"{operation}.sat.{self._suffix(value)}.{self._suffix(x)}"
            return self._invoke(name, self._type(value), self._pair(x))
        if is_float(old):
            operation = "fpext" if growth > 0 else "fptrunc"
        elif is_float(new):
            operation = "sitofp" if is_signed(old) else "uitofp"
        elif growth > 0:
            operation = "sext" if is_signed(old) else "zext"
        else:
            operation = "trunc" if growth < 0 else "bitcast"
        return self._emit(f"{operation} {self._typed(x)} to {self._type(value)}")

    def _like(self, x: Instruction, element: str) -> str:
        return self._wide(element) if x.vector else element

    def _on_bits(self, x: Instruction, operation: str, name: str, number: int) -> str:
        """An operation on 32-bit integers, in the form of `x`, with a constant."""
        constant = f"splat (i32 {number})" if x.vector else number
        return self._emit(f"{operation} {self._like(x, 'i32')} {name}, {constant}")

    def _from_bfloat16(self, x: Instruction) -> str:
        bits = self._emit(f"zext {self._typed(x)} to {self._like(x, 'i32')}")
        bits = self._on_bits(x, "shl", bits, 16)
        return self._emit(f"bitcast {self._like(x, 'i32')} {bits} to {self._like(x, 'float')}")

    def _to_bfloat16(self, x: Instruction) -> str:
        """Round to the nearest, and to even on a tie."""
        words, halves = self._like(x, "i32"), self._like(x, "i16")
        if x.vector and self._kernel.processor.has_bfloat16:
            rounded = self._emit(f"fptrunc {self._typed(x)} to {self._wide('bfloat')}")
            return self._emit(f"bitcast {self._wide('bfloat')} {rounded} to {halves}")
        bits = self._emit(f"bitcast {self._typed(x)} to {words}")
        odd = self._on_bits(x, "and", self._on_bits(x, "lshr", bits, 16), 1)
        raised = self._emit(f"add {words} {self._on_bits(x, 'add', bits, 0x7FFF)}, {odd}")
        # The carry could turn a NaN into a number.
        is_nan = self._emit(f"fcmp uno {self._typed(x)}, {self._names[x]}")
        quiet = self._on_bits(x, "or", bits, 0x400000)
        bits = self._emit(
            f"select {self._like(x, 'i1')} {is_nan}, {words} {quiet}, {words} {raised}"
        )
        return self._emit(f"trunc {words} {self._on_bits(x, 'lshr', bits, 16)} to {halves}")

    def _bitcast(self, value: Instruction, x: Instruction) -> str:
        return self._emit(f"bitcast {self._typed(x)} to {self._type(value)}")

    def _splat(self, value: Instruction, x: Instruction) -> str:
        element, name = self._pair(x)
        return f"splat ({element} {name})" if x.op == "constant" else self._spread(element, name)

    def _ramp(self, value: Instruction, first: Instruction, step: Instruction) -> str:
        wide, numbers = self._wide("i64"), _list("i64", range(self._lanes))
        steps = self._emit(f"mul {wide} {self._splat(value, step)}, {numbers}")
        return self._emit(f"add {wide} {self._splat(value, first)}, {steps}")

    def _mask(self, value: Instruction, count: Instruction) -> str:
        if count.op == "constant":
            return _list("i1", (int(lane < count.detail) for lane in range(self._lanes)))
        limit = self._spread("i32", self._emit(f"trunc {self._typed(count)} to i32"))
        return self._emit(
            f"icmp sgt {self._wide('i32')} {limit}, {_list('i32', range(self._lanes))}"
        )

    def _pack(self, value: Instruction, *parts: Instruction) -> str:
        name = "zeroinitializer"
        for lane, part in enumerate(parts):
            name = self._emit(
                f"insertelement {self._type(value)} {name}, {self._typed(part)}, i32 {lane}"
            )
        return name

    def _lane(self, value: Instruction, x: Instruction) -> str:
        return self._emit(f"extractelement {self._typed(x)}, i32 {value.detail}")

    def _any(self, value: Instruction, x: Instruction) -> str:
        bits = self._emit(f"bitcast {self._typed(x)} to i{self._lanes}")
        return self._emit(f"icmp ne i{self._lanes} {bits}, 0")

    def _shuffle(self, value: Instruction, *args: Instruction) -> str:
        pattern = f"{self._wide('i32')} {_list('i32', value.detail)}"
        name = self._emit(f"shufflevector {self._typed(*args)}, {pattern}")
        if not is_float(value.dtype):
            return name
        # Otherwise LLVM searches through a transpose's rounds for long, and finds nothing better.
        kind = self._type(value)
        return self._invoke(f"arithmetic.fence.{self._suffix(value)}", kind, (kind, name))

    def _offset(self, value: Instruction, *args: Instruction) -> str:
        return self._emit(f"getelementptr {_llvm_type(value.dtype).name}, {self._typed(*args)}")

    def _access(self, value: Instruction, mask: tuple[Instruction, ...]) -> list[tuple[str, str]]:
        """The alignment and mask arguments of a masked intrinsic."""
        active = self._names[mask[0]] if mask else "splat (i1 1)"
        return [("i32", str(value.dtype.itemsize)), (self._wide("i1"), active)]

    def _load(self, value: Instruction, address: Instruction, *mask: Instruction) -> str:
        kind = self._type(value)
        if not mask:
            return self._emit(f"load {kind}, {self._typed(address)}, align {value.dtype.itemsize}")
        args = self._pair(address), *self._access(value, mask), (kind, "zeroinitializer")
        return self._invoke(f"masked.load.{self._suffix(value)}.p0", kind, *args)

    def _store(
        self, value: Instruction, address: Instruction, x: Instruction, *mask: Instruction
    ) -> str:
        if not mask:
            self._lines.append(f"store {self._typed(x, address)}, align {value.dtype.itemsize}")
            return ""
        if (
            mask[0].op == "mask"
            and (count := mask[0].args[0]).op == "constant"
            and count.detail == 1
        ):
            # LLVM would make this a scalar store too, but of a narrowed number's former width.
            first = self._emit(f"extractelement {self._typed(x)}, i32 0")
            stored = f"{_llvm_type(x.dtype).name} {first}, {self._typed(address)}"
            self._lines.append(f"store {stored}, align {value.dtype.itemsize}")
            return ""
        args = self._pair(x), self._pair(address), *self._access(value, mask)
        return self._invoke(f"masked.store.{self._suffix(value)}.p0", "void", *args)

    def _prefetch(self, value: Instruction, address: Instruction) -> str:
        use, second_level, data = (("i32", str(number)) for number in (int(value.detail), 2, 1))
        return self._invoke("prefetch.p0", "void", self._pair(address), use, second_level, data)

    def _gather(
        self, value: Instruction, base: Instruction, index: Instruction, *mask: Instruction
    ) -> str:
        kind, addresses = self._type(value), (self._wide("ptr"), self._offset(value, base, index))
        args = addresses, *self._access(value, mask), (kind, "zeroinitializer")
        return self._invoke(f"masked.gather.{self._suffix(value)}.v{self._lanes}p0", kind, *args)

    def _scatter(
        self,
        value: Instruction,
        base: Instruction,
        index: Instruction,
        x: Instruction,
        *mask: Instruction,
    ) -> str:
        addresses = self._wide("ptr"), self._offset(value, base, index)
        args = self._pair(x), addresses, *self._access(value, mask)
        return self._invoke(f"masked.scatter.{self._suffix(value)}.v{self._lanes}p0", "void", *args)

    def _variable(self, value: Instruction) -> str:
        name = f"%v{next(self._numbers)}"
        # Only cells in the entry block become registers.
        self._lines.insert(0, f"{name} = alloca {self._type(value)}")
        return name

    def _get(self, value: Instruction, cell: Instruction) -> str:
        return self._emit(f"load {self._type(value)}, ptr {self._names[cell]}")

    def _set(self, value: Instruction, cell: Instruction, x: Instruction) -> str:
        self._lines.append(f"store {self._typed(x)}, ptr {self._names[cell]}")
        return ""

    def _when(self, statement: Instruction, condition: Instruction) -> str:
        label = f"when{next(self._numbers)}"
        self._lines.append(f"br {self._typed(condition)}, label %{label}, label %{label}.end")
        self._start(label)
        self._block(statement.detail)
        self._lines.append(f"br label %{label}.end")
        self._start(f"{label}.end")
        return ""

    def _loop(self, statement: Instruction, *bounds: Instruction) -> str:
        start, stop, step = (self._names[bound] for bound in bounds)
        label, before = f"loop{next(self._numbers)}", self._label
        index = self._names[statement.detail.instructions[0]] = f"%{label}.index"
        entered = self._emit(f"icmp slt i64 {start}, {stop}")
        self._lines.append(f"br i1 {entered}, label %{label}, label %{label}.end")
        self._start(label)
        self._lines.append(f"{index} = phi i64 [{start}, %{before}], [{index}.next, %{label}.next]")
        self._block(statement.detail)
        self._lines.append(f"br label %{label}.next")
        self._start(f"{label}.next")
        self._lines.append(f"{index}.next = add nsw i64 {index}, {step}")
        again = self._emit(f"icmp slt i64 {index}.next, {stop}")
        self._lines.append(f"br i1 {again}, label %{label}, label %{label}.end")
        self._start(f"{label}.end")
        return ""

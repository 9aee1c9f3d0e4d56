"""Prints a traced kernel as CUDA C, in which each thread takes one task after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite.backends.cuda.alignment import LANES, Alignment
from dragonlite.backends.cuda.bundle import BLOCK_THREADS, Bundle, Member
from dragonlite.backends.cuda.device_functions import CONVERSIONS, functions_called_in
from dragonlite.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
    is_float,
    is_signed,
)
from dragonlite.errors import DTypeError
from dragonlite.kernels.ir import Block, Instruction, live_instructions
from dragonlite.kernels.language import Kernel

KERNEL_NAME = "KERNEL"
WARP_THREADS = 32
# Blocks on a multiprocessor. Unless it is told, the assembler spills to make room for more.
_LEAST_BLOCKS = 2

_C_TYPES = {
    FLOAT32: "float",
    FLOAT64: "double",
    INT32: "int",
    INT64: "long long",
    UINT8: "unsigned char",
    UINT32: "unsigned int",
    BOOL: "bool",
    **dict.fromkeys(CONVERSIONS, "unsigned short"),  # the bits
}
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "quot": "/",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shl")
_VECTOR_TYPES = {FLOAT32: "float4", INT32: "int4", UINT32: "uint4"}

#: For the types of which a vector is narrower than 16 bytes: the one word that it travels in.
_WORDS = {UINT8: "unsigned", **dict.fromkeys(CONVERSIONS, "unsigned long long")}


def c_type(dtype: DType) -> str:
    """The name of `dtype` in CUDA C."""
    if dtype not in _C_TYPES:
        raise DTypeError(f"the GPU has no kernels for {dtype}", fix="convert it with astype")
    return _C_TYPES[dtype]


def _literal(value: float, dtype: DType) -> str:
    """A constant in C. Floats go by their bits: NVRTC has no INFINITY, and nothing rounds twice."""
    if dtype == FLOAT32:
        return f"__int_as_float((int){np.float32(value).view(np.uint32):#x}u)"
    if dtype in CONVERSIONS:
        return f"to_{dtype}({_literal(value, FLOAT32)})"
    if dtype == FLOAT64:
        return f"__longlong_as_double((long long){np.float64(value).view(np.uint64):#x}ull)"
    return f"(({c_type(dtype)}){int(value) % 2**64:#x}ull)"


def _cast(x: str, old: DType, new: DType) -> str:
    """A conversion in C. Floats saturate when they become integers, which C leaves undefined."""
    if old in CONVERSIONS:
        return _cast(f"from_{old}({x})", FLOAT32, new)
    if new in CONVERSIONS:
        return f"to_{new}((float){x})"
    plain = f"({c_type(new)}){x}"
    if not is_float(old) or is_float(new):
        return plain
    limits = np.iinfo(new)
    high = f"{x} >= {_literal(limits.max + 1.0, old)} ? {_literal(limits.max, new)}"
    low = f"{x} <= {_literal(limits.min, old)} ? {_literal(limits.min, new)}"
    return f"{high} : {low} : {x} != {x} ? 0 : {plain}"


def print_kernel(kernel: Kernel) -> str:
    """The CUDA C source of `kernel`, which must be launched with blocks of `BLOCK_THREADS`.

    Its first parameter is the number of tasks, and `kernel.arguments` follow.
    """
    functions, lines = _bundle(kernel) if isinstance(kernel, Bundle) else ([], _lines(kernel))
    blocks = 1 if kernel.needs_all_registers else _LEAST_BLOCKS
    text = "\n".join(
        [
            *functions,
            f'extern "C" __global__ void __launch_bounds__({BLOCK_THREADS}, {blocks})',
            f"{KERNEL_NAME}(long long tasks{_parameters(kernel)}) {{",
            "for (long long task = blockIdx.x * (long long)blockDim.x + threadIdx.x; task < tasks;",
            "     task += gridDim.x * (long long)blockDim.x) {",
            *lines,
            "}}\n",
        ]
    )
    return functions_called_in(text) + text


def _type(value: Instruction) -> str:
    return c_type(value.dtype) + "*" * value.pointer


def _parameters(kernel: Kernel) -> str:
    return "".join(f", {_type(p)} p{p.detail}" for p in kernel.parameters)


def _given(value: Instruction) -> str:
    return _literal(value.detail, value.dtype) if value.op == "constant" else f"p{value.detail}"


def _lines(kernel: Kernel) -> list[str]:
    printer = _Printer(kernel)
    printer.block(kernel.root)
    return printer.lines


def _bundle(bundle: Bundle) -> tuple[list[str], list[str]]:
    """A device function for each kernel in `bundle`, and the lines that call this task's one."""
    functions, lines = [], []
    for number, (kernel, members) in enumerate(bundle.kinds):
        name = f"{KERNEL_NAME}_{number}"
        functions += [
            f"__device__ __forceinline__ void {name}(long long task{_parameters(kernel)}) {{",
            *_lines(kernel),
            "}",
        ]
        arguments = "".join(f", a{p.detail}" for p in kernel.parameters)
        lines += [
            f"{'else ' * bool(number)}if (task < {_given(members[-1].stop)}) {{",
            "long long first;",
            *(f"{_type(p)} a{p.detail};" for p in kernel.parameters),
            *_find_member(members),
            f"first = (first + {BLOCK_THREADS - 1}) & -{BLOCK_THREADS};",
            f"if (task >= first) {name}(task - first{arguments});",
            "}",
        ]
    return functions, lines


def _find_member(members: Sequence[Member]) -> list[str]:
    """The lines of a binary search for this task's member, which load its arguments."""
    if half := len(members) // 2:
        early, late = _find_member(members[:half]), _find_member(members[half:])
        return [f"if (task < {_given(members[half].after)}) {{", *early, "} else {", *late, "}"]
    taken = "".join(f" a{i} = {_given(x)};" for i, x in enumerate(members[0].arguments))
    return [f"first = {_given(members[0].after)};{taken}"]


class _Printer:
    """Prints a kernel's body. A vector is a variable for each lane: only memory access is wide."""

    def __init__(self, kernel: Kernel):
        self._live = live_instructions(kernel.root)
        self._alignment = Alignment(kernel)
        #: For each lane. A scalar has the same in all.
        self._names: dict[Instruction, list[str]] = {}
        self.lines: list[str] = []

    def block(self, block: Block) -> None:
        for instruction in block.instructions:
            if instruction in self._live and instruction not in self._names:
                self._instruction(instruction)

    def _instruction(self, value: Instruction) -> None:
        name, args = f"v{len(self._names)}", [self._names[arg] for arg in value.args]
        names = [f"{name}_{i}" for i in range(LANES)] if value.vector else [name] * LANES
        self._names[value] = names
        lanes = [[arg[i] for arg in args] for i in range(LANES if value.vector else 1)]
        match value.op:
            case "constant" | "parameter":
                self._names[value] = [_given(value)] * LANES
            case "task":
                self._names[value] = ["task"] * LANES
            case "splat":
                self._names[value] = args[0]
            case "lane":
                self._names[value] = [args[0][value.detail]] * LANES
            case "any":
                self.lines.append(f"bool {name} = {' || '.join(args[0])};")
            case "pack":
                self._names[value] = [arg[0] for arg in args]
            case "variable":
                self.lines.append(f"{_type(value)} {', '.join(names[: len(lanes)])};")
            case "set":
                self.lines += [f"{cell} = {x};" for cell, x in lanes]
            case "store" if self._is_wide(value, unmasked=2):
                self.lines.append(_wide_store(value.dtype, args[0][0], args[1]))
            case "store":
                self.lines += [f"{at}[{i}] = {x};" for i, (at, x) in enumerate(lanes)]
            case "scatter":
                self.lines += [f"{at}[{i}] = {x};" for at, i, x in lanes]
            case "shared":
                element = c_type(value.dtype)
                self.lines.append(f"__shared__ __align__(16) {element} {name}[{value.detail}];")
            case "barrier":
                self.lines.append("__syncthreads();")
            case "when":
                self._nested(f"if ({args[0][0]})", value.detail)
            case "loop":
                self._names[value.detail.instructions[0]] = names
                self._alignment.enter(value)
                start, stop, step = lanes[0]
                header = f"for (long long {name} = {start}; {name} < {stop}; {name} += {step})"
                self._nested(header, value.detail)
            case "load" if self._is_wide(value, unmasked=1):
                load, self._names[value] = _wide_load(value.dtype, name, args[0][0])
                self.lines.append(load)
            case _:
                self.lines += [
                    f"{_type(value)} {names[i]} = {_expression(value, lane, i)};"
                    for i, lane in enumerate(lanes)
                ]

    def _is_wide(self, access: Instruction, unmasked: int) -> bool:
        """Whether a load or store can be one aligned access to a whole vector.

        `unmasked` is how many arguments it has if all its lanes are active.
        """
        whole = access.vector and len(access.args) == unmasked
        packs = access.dtype in _VECTOR_TYPES or access.dtype in _WORDS
        return whole and packs and self._alignment.of(access.args[0]) == LANES

    def _nested(self, header: str, body: Block) -> None:
        self.lines.append(f"{header} {{")
        self.block(body)
        self.lines.append("}")


def _wide_load(dtype: DType, name: str, address: str) -> tuple[str, list[str]]:
    """The statement of a vector load, and each lane of its result."""
    if vector := _VECTOR_TYPES.get(dtype):
        return f"{vector} {name} = *({vector}*){address};", [f"{name}.{lane}" for lane in "xyzw"]
    word, bits = _WORDS[dtype], 8 * dtype.itemsize
    lanes = [f"(({c_type(dtype)})({name} >> {bits * i}))" for i in range(LANES)]
    return f"{word} {name} = *({word}*){address};", lanes


def _wide_store(dtype: DType, address: str, lanes: Sequence[str]) -> str:
    if vector := _VECTOR_TYPES.get(dtype):
        return f"*({vector}*){address} = make_{vector}({', '.join(lanes)});"
    word, bits = _WORDS[dtype], 8 * dtype.itemsize
    joined = " | ".join(f"({word}){x} << {bits * i}" for i, x in enumerate(lanes))
    return f"*({word}*){address} = {joined};"


def _index_division(value: Instruction, a: str, b: str) -> str:
    divisor = value.args[1]
    if divisor.op != "constant" or divisor.detail.bit_count() != 1:
        return f"index_{value.op}({a}, {b})"
    if value.op == "div":
        return f"{a} >> {divisor.detail.bit_length() - 1}"
    return f"{a} & ({b} - 1)"


def _masked(load: str, mask: Sequence[str]) -> str:
    return f"{mask[0]} ? {load} : 0" if mask else load


def _expression(value: Instruction, args: list[str], lane: int) -> str:
    suffix = "f" if value.dtype == FLOAT32 else ""
    match value.op:
        case op if op in _WRAPPING and is_signed(value.dtype):
            unsigned = f"(unsigned {_type(value)})"  # signed overflow is undefined in C
            return f"({_type(value)})({unsigned}{args[0]} {_OPERATORS[op]} {unsigned}{args[1]})"
        case "rem" if is_float(value.dtype):
            return f"fmod{suffix}({args[0]}, {args[1]})"
        case "div" | "rem" if value.dtype == INT64:
            return _index_division(value, *args)
        case op if op in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        case "neg":
            return f"-{args[0]}"
        case "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "fma" | "call":
            return f"{value.detail or 'fma'}{suffix}({', '.join(args)})"
        case "cast":
            return _cast(args[0], value.args[0].dtype, value.dtype)
        case "bitcast" if (value.args[0].dtype, value.dtype) == (FLOAT32, INT32):
            return f"__float_as_int({args[0]})"
        case "offset":
            return f"{args[0]} + {args[1]}"
        case "load":
            return _masked(f"{args[0]}[{lane}]", args[1:])
        case "gather":
            return _masked(f"{args[0]}[{args[1]}]", args[2:])
        case "ramp":
            return f"{args[0]} + {lane} * {args[1]}"
        case "exchange" if value.detail < WARP_THREADS:
            return f"__shfl_xor_sync(0xffffffffu, {args[0]}, {value.detail})"
        case "exchange":
            return f"between_warps({args[0]}, {value.detail})"
        case "arrive":
            return f"last_to_arrive({args[0]}, {args[1]})"
        case "get":
            return args[0]
    raise AssertionError(f"{value.op} has no CUDA form")

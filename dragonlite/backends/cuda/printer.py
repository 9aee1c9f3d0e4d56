"""Prints a traced kernel as CUDA C, in which each thread takes one task after another."""

from __future__ import annotations

import numpy as np

from dragonlite.graph.op import DType
from dragonlite.kernels.ir import Block, Instruction, live_instructions
from dragonlite.kernels.language import Kernel

KERNEL_NAME = "KERNEL"
BLOCK_THREADS = 256

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint32": "unsigned int",
    "bool": "bool",
}
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "quot": "/",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shl")


def _literal(value: float, dtype: DType) -> str:
    """Floats go by their bits: NVRTC has no INFINITY, and nothing is rounded twice."""
    if dtype == np.float32:
        return f"__int_as_float((int){np.float32(value).view(np.uint32):#x}u)"
    if dtype == np.float64:
        return f"__longlong_as_double((long long){np.float64(value).view(np.uint64):#x}ull)"
    return f"(({C_TYPES[dtype.name]}){int(value) % 2**64:#x}ull)"


def _cast(x: str, old: DType, new: DType) -> str:
    plain = f"({C_TYPES[new.name]}){x}"
    if old.kind != "f" or new.kind == "f":
        return plain
    limits = np.iinfo(new)
    high = f"{x} >= {_literal(limits.max + 1.0, old)} ? {_literal(limits.max, new)}"
    low = f"{x} <= {_literal(limits.min, old)} ? {_literal(limits.min, new)}"
    return f"{high} : {low} : {x} != {x} ? 0 : {plain}"


def print_kernel(kernel: Kernel) -> str:
    """The first parameter is the number of tasks; `kernel.arguments` follow."""
    printer = _Printer(kernel)
    printer.block(kernel.root)
    parameters = "".join(f", {_type(p)} p{p.detail}" for p in kernel.parameters)
    return "\n".join(
        [
            f'extern "C" __global__ void __launch_bounds__({BLOCK_THREADS})',
            f"{KERNEL_NAME}(long long tasks{parameters}) {{",
            "for (long long task = blockIdx.x * (long long)blockDim.x + threadIdx.x; task < tasks;",
            "     task += gridDim.x * (long long)blockDim.x) {",
            *printer.lines,
            "}}\n",
        ]
    )


def _type(value: Instruction) -> str:
    return C_TYPES[value.dtype.name] + "*" * value.pointer


class _Printer:
    def __init__(self, kernel: Kernel):
        self._live = live_instructions(kernel.root)
        self._names: dict[Instruction, str] = {}
        self.lines: list[str] = []

    def block(self, block: Block) -> None:
        for instruction in block.instructions:
            if instruction in self._live and instruction not in self._names:
                self._instruction(instruction, [self._names[arg] for arg in instruction.args])

    def _instruction(self, instruction: Instruction, args: list[str]) -> None:
        name = self._names[instruction] = f"v{len(self._names)}"
        match instruction.op:
            case "constant":
                self._names[instruction] = _literal(instruction.detail, instruction.dtype)
            case "parameter":
                self._names[instruction] = f"p{instruction.detail}"
            case "task":
                self._names[instruction] = "task"
            case "variable":
                self.lines.append(f"{_type(instruction)} {name};")
            case "set":
                self.lines.append(f"{args[0]} = {args[1]};")
            case "store":
                self.lines.append(f"*{args[0]} = {args[1]};")
            case "when":
                self._nested(f"if ({args[0]})", instruction.detail)
            case "loop":
                self._names[instruction.detail.instructions[0]] = name
                header = (
                    f"for (long long {name} = {args[0]}; {name} < {args[1]}; {name} += {args[2]})"
                )
                self._nested(header, instruction.detail)
            case _:
                self.lines.append(
                    f"{_type(instruction)} {name} = {_expression(instruction, args)};"
                )

    def _nested(self, header: str, body: Block) -> None:
        self.lines.append(f"{header} {{")
        self.block(body)
        self.lines.append("}")


def _expression(value: Instruction, args: list[str]) -> str:
    suffix = "f" if value.dtype == np.float32 else ""
    match value.op:
        case op if op in _WRAPPING and value.dtype.kind == "i":
            unsigned = f"(unsigned {_type(value)})"  # signed overflow is undefined in C
            return f"({_type(value)})({unsigned}{args[0]} {_OPERATORS[op]} {unsigned}{args[1]})"
        case "rem" if value.dtype.kind == "f":
            return f"fmod{suffix}({args[0]}, {args[1]})"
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
        case "offset":
            return f"{args[0]} + {args[1]}"
        case "load":
            return f"*{args[0]}"
        case "get":
            return args[0]
    raise AssertionError(f"{value.op} has no CUDA form")

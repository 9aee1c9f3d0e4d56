"""From a task to the CPU's programs: which kernel computes what, and the table that calls them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dragonlite.backends.cpu.codegen.linker import link
from dragonlite.backends.cpu.codegen.llvm import Compiler, host
from dragonlite.backends.cpu.codegen.printer import KERNEL_NAME, print_kernel
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.program import (
    CODE,
    NOTHING,
    TABLE,
    WORD,
    CpuProgram,
    Stretch,
    Table,
)
from dragonlite.backends.cpu.tuned import (
    attention,
    conv,
    depthwise,
    factors,
    few_rows,
    matmul,
    outer_products,
    planar,
    volumes,
    winograd_choice,
)
from dragonlite.backends.cpu.tuned.chains import Chain
from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.plan import Plan
from dragonlite.compiler.rewrite import Rule
from dragonlite.core.sizes import Dim
from dragonlite.graph.op import Contraction
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad
from dragonlite.graph.primitives.matmul import MatMul, MatrixProduct
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.lowering import shared_lowerings
from dragonlite.kernels.sharing import Launch, launches_of
from dragonlite.kernels.trace import trace
from dragonlite.ops.attention import Attention, AttentionGrad

# The first that applies wins. What none takes (such as float64) runs on the shared kernels.
_TILED = (
    (Attention, attention.lower),
    (AttentionGrad, attention.lower_grad),
    (Contraction, factors.in_float32_if_no_faster),
    (MatMul, outer_products.lower_matmul),
    (MatrixProduct, few_rows.lower),
    (MatrixProduct, matmul.lower),
    (Conv, volumes.lower_forward),
    (Conv, planar.lower_forward),
    (Conv, winograd_choice.lower_forward),
    (Conv, depthwise.lower_forward),
    (Conv, conv.lower_forward),
    (ConvDataGrad, volumes.lower_data_grad),
    (ConvDataGrad, planar.lower_data_grad),
    (ConvDataGrad, winograd_choice.lower_data_grad),
    (ConvDataGrad, depthwise.lower_data_grad),
    (ConvDataGrad, conv.lower_data_grad),
    (ConvFilterGrad, volumes.lower_filter_grad),
    (ConvFilterGrad, planar.lower_filter_grad),
    (ConvFilterGrad, winograd_choice.lower_filter_grad),
    (ConvFilterGrad, depthwise.lower_filter_grad),
    (ConvFilterGrad, outer_products.lower_filter_grad),
    (ConvFilterGrad, conv.lower_filter_grad),
    (Contraction, factors.on_rounded_factors),
)


def lowerings_for(machine: Machine) -> list[Rule]:
    tiled = [Rule(kind, partial(lower, machine)) for kind, lower in _TILED]
    return tiled + shared_lowerings(machine.processor)


class Traced(NamedTuple):
    launches: dict[Group, Launch]
    #: For each kernel, the number of its text.
    numbers: dict[Kernel, int]


def kernel_of(plan: Plan, group: Group, machine: Machine) -> Kernel:
    if isinstance(group, Chain):
        return group.trace(plan, machine)
    return trace(plan, group, machine.processor)


def trace_kernels(plans: Sequence[Plan], machine: Machine, add: Callable[[str], int]) -> Traced:
    """Trace the plans together, since they share many kernels. `add` numbers each text."""
    numbers: dict[Kernel, int] = {}

    def traced(plan: Plan, group: Group) -> Kernel:
        kernel = kernel_of(plan, group, machine)
        numbers[kernel] = add(print_kernel(kernel))
        return kernel

    return Traced(launches_of(plans, traced), numbers)


def programs_of(plans: Sequence[Plan], machine: Machine) -> list[CpuProgram]:
    with Compiler(host(), machine.threads) as compiler:
        launches, numbers = trace_kernels(plans, machine, compiler.add)
        code, functions = link(compiler.objects())
    places = {kernel: functions[number][KERNEL_NAME] for kernel, number in numbers.items()}
    return [
        CpuProgram(table_of(plan, launches, places), code, plan.ports, machine.threads, plan)
        for plan in plans
    ]


def table_of(plan: Plan, launches: Mapping[Group, Launch], places: Mapping[Kernel, int]) -> Table:
    """The plan's table of launches. `places` has each kernel's offset within the code."""
    formulas: dict[Dim, int] = {}

    def number(formula: Dim) -> int:
        return formulas.setdefault(formula, len(formulas))

    stretches = [
        _stretch(loop.count if loop else 1, [launches[x] for x in run], places, number)
        for loop, run in stages(plan.groups)
    ]
    scratch = list(dict.fromkeys(launches[group].kernel.scratch_bytes for group in plan.groups))
    return Table(list(formulas), stretches, len(plan.given), plan.arena.packing, scratch)


def _stretch(
    repeats: Dim,
    launches: Sequence[Launch],
    places: Mapping[Kernel, int],
    number: Callable[[Dim], int],
) -> Stretch:
    heads: list[tuple[Dim, Dim, int]] = []
    arguments: list[tuple[Dim, Dim, int]] = []
    width = WORD * sum(len(launch.arguments) for launch in launches)
    for kernel, passed in launches:
        start = WORD * len(arguments)
        heads += [(places[kernel], 0, CODE), (start, width, TABLE), (kernel.tasks, 0, NOTHING)]
        arguments += [
            (item.offset, item.per_step, item.buffer)
            if isinstance(item, Address)
            else (item, 0, NOTHING)
            for item in passed
        ]
    rows = (
        np.array([(number(a), number(b), c) for a, b, c in words], np.int32).reshape(-1, 3).T
        for words in (heads, arguments)
    )
    return Stretch(repeats, *rows)

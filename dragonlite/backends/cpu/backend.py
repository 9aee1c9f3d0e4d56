"""The CPU back end: which kernel computes what."""

from __future__ import annotations

from functools import partial

from dragonlite.backends.base import Backend
from dragonlite.backends.cpu.codegen.jit import jit
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.program import CpuProgram, load_plans
from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.backends.cpu.tuned import conv, depthwise, matmul, outer_products, winograd_choice
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.rewrite import Rule
from dragonlite.compiler.task import Task
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad
from dragonlite.graph.primitives.matmul import MatMul, MatrixProduct
from dragonlite.kernels.lowering import shared_lowerings

# The first that applies wins. What none takes (such as float64) runs on the shared kernels.
_TILED = (
    (MatMul, outer_products.lower_matmul),
    (MatrixProduct, matmul.lower),
    (Conv, winograd_choice.lower_forward),
    (Conv, depthwise.lower_forward),
    (Conv, conv.lower_forward),
    (ConvDataGrad, winograd_choice.lower_data_grad),
    (ConvDataGrad, depthwise.lower_data_grad),
    (ConvDataGrad, conv.lower_data_grad),
    (ConvFilterGrad, winograd_choice.lower_filter_grad),
    (ConvFilterGrad, depthwise.lower_filter_grad),
    (ConvFilterGrad, outer_products.lower_filter_grad),
    (ConvFilterGrad, conv.lower_filter_grad),
)


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, machine: Machine | None = None):
        self.machine = machine or Machine.with_features(jit().features, thread_count())
        self.lowerings = [Rule(kind, partial(lower, self.machine)) for kind, lower in _TILED]
        self.lowerings += shared_lowerings(self.machine.processor)

    def compile(self, task: Task) -> list[CpuProgram]:
        return load_plans(make_plans(task, self), self.machine)

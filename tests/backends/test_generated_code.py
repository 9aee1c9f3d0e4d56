"""The CPU's kernels stay inside their buffers, repeat their bits, and build for other machines."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.codegen.compiling import kernel_of
from dragonlite.backends.cpu.codegen.llvm import CodeTarget, compile_object
from dragonlite.backends.cpu.codegen.printer import print_kernel
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.pool import native_source
from dragonlite.core.sizes import example, symbol
from dragonlite.kernels import trace as tracing
from tests.support.graphs import MACHINES, Graph, cpu_backend, leaf, normal, plan_of
from tests.support.guards import GuardedBackend

SHAPES = [(16, 3, 25, 25), (24, 3, 3, 3), (24, 24, 3, 3), (24, 1, 3, 3), (24, 5)]


def training_step():
    """Every family of kernel: direct, Winograd, depthwise, pooling, products, folds and maps."""
    inputs = [leaf(symbol("batch", SHAPES[0][0]), *SHAPES[0][1:])]
    inputs += [leaf(*shape) for shape in SHAPES[1:]]
    x, first, second, each, last = inputs
    y = ops.conv2d(ops.tanh(ops.conv2d(x, first * 0.2, pad=1)), second * 0.1, pad=1)
    y = ops.conv2d(ops.avg_pool(y, 2, stride=2), each, group=24)
    cost = ops.softmax(y.mean((2, 3)) @ last).max(1).sum()
    return inputs, [cost, *dg.grad(cost, inputs)]


@pytest.mark.parametrize("threads", [1, 2, 7, 16])
def test_any_number_of_threads_is_right_and_repeats_its_bits(threads, rng):
    graph, arrays = Graph(*training_step()), [normal(rng, *shape) for shape in SHAPES]
    backend = cpu_backend(Machine(8, 16, threads))
    graph.check(backend, *arrays, tolerance=2e-4)
    first, *later = ([x.tobytes() for x in graph(backend, *arrays)] for _ in range(4))
    assert later == [first] * 3


@pytest.mark.parametrize(("channels", "side", "kernel"), [(3, 224, 7), (64, 56, 3), (512, 7, 3)])
def test_heavy_kernels_have_tasks_for_32_threads(channels, side, kernel):
    x, w = leaf(8, channels, side, side), leaf(max(channels, 64), channels, kernel, kernel)
    y = ops.conv2d(x, w, pad=kernel // 2)
    dy, machine = leaf(*y.shape), Machine(16, 32, 32)
    plan = plan_of([x, w, dy], [y, *dg.grad(y * dy, [x, w])], CpuBackend(machine))
    heavy = [group for group in plan.groups if group.anchor is not None]
    kernels = [tracing.trace(plan, group, machine.processor) for group in heavy]
    assert len(kernels) >= 3
    assert min(example(kernel.tasks) for kernel in kernels) >= 32


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", {"avx512f": True}),
        ("x86_64-pc-windows-msvc", "haswell", {"avx": True}),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", {}),
        ("arm64-apple-darwin", "apple-m1", {}),
    ],
)
def test_kernels_cross_compile(triple, cpu, features):
    target = CodeTarget(triple, cpu)
    machine = Machine.with_features(features.get, 4)
    plan = plan_of(*training_step(), CpuBackend(machine))
    texts = {print_kernel(kernel_of(plan, group, machine)) for group in plan.groups}
    for text in texts:
        assert b"KERNEL" in compile_object(text, target)
    assert b"serve" in compile_object(native_source(triple), target)


@pytest.mark.parametrize("stray", ["output", "temporary", "scratch"])
def test_the_guard_zones_catch_a_stray_write(stray, monkeypatch):
    emit_map = tracing.emit_map

    def planted(body):
        emit_map(body)
        if stray == "scratch":
            body.k.scratch(8)[40] = 1.0
        else:
            body.operand(body.group.stored[0])[[16, 0]] = body.k.value(1.0, np.dtype("f4"))

    monkeypatch.setattr(tracing, "emit_map", planted)
    x = leaf(16, 16)
    graph = Graph([x], [ops.tanh(x) @ x if stray == "temporary" else ops.tanh(x)])
    with pytest.raises(AssertionError, match="a write be"):
        graph(GuardedBackend(MACHINES[0]), np.ones(x.shape, np.float32))


def test_repeated_blocks_are_traced_once():
    def traced(depth):
        y, weights = leaf(4, 8), [leaf(8, 8) for _ in range(depth)]
        inputs, before = [y, *weights], tracing.statistics.traced
        for w in weights:
            y = ops.tanh(y @ w)
        rng = np.random.default_rng(0)
        Graph(inputs, [y]).check(cpu_backend(MACHINES[0]), *(normal(rng, *x.shape) for x in inputs))
        return tracing.statistics.traced - before

    assert traced(6) == traced(1)

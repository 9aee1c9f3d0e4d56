"""`dragonlite time`."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Annotated

import typer

from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.run.timing import TimingBackend
from dragonlite.base.progress import tracked
from dragonlite.base.terminal import on_terminal
from dragonlite.caffe import TEST, TRAIN
from dragonlite.caffe.engine.engine import Engine
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.caffe.engine.net import engine_of
from dragonlite.cli import flags, messages, onnx_files
from dragonlite.cli.device import choose_device
from dragonlite.cli.flags import Phase
from dragonlite.cli.model import Iterations, Model, load_net
from dragonlite.cli.survey import given_shapes
from dragonlite.cli.time_table import LayerTime, time_table, tracks
from dragonlite.errors import ArgumentError
from dragonlite.report.chrome_trace import write_trace
from dragonlite.report.profile import Profile


def time(
    model: Model,
    iterations: Iterations = 50,
    phase: Annotated[Phase, typer.Option(case_sensitive=False, help="The net's phase.")] = (
        Phase.TRAIN
    ),
    weights: flags.Weights = "",
    gpu: flags.Gpu = "",
    precision: flags.Precision = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
    trace: Annotated[
        str, typer.Option(metavar="FILE", help="Write a Chrome trace, for ui.perfetto.dev.")
    ] = "",
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="INPUT=NxCxHxW", help="For an input of a .onnx file."),
    ] = None,
) -> None:
    """Time a net layer by layer, as Caffe does, and then fused, as it normally runs."""
    choose_device(gpu)
    if onnx_files.is_onnx(model):
        onnx_files.refuse_net_options(model, weights=weights, level=level, stage=stage, fork=fork)
        onnx_files.time_model(model, given_shapes(shapes), precision, iterations, trace)
        return
    if shapes:
        raise ArgumentError("--shape is for a .onnx file", fix="change the prototxt's Input")
    loaded = load_net(
        model, TRAIN if phase is Phase.TRAIN else TEST, weights, level, stage, precision, fork
    )
    net = engine_of(loaded)
    times = _time_layers(net, iterations)
    _time_fused(net, iterations)
    profile = _time_kernels(net, iterations)
    for line in time_table(times, profile):
        messages.result(line)
    if trace:
        write_trace(tracks(times, profile), trace)
        messages.result(f"Wrote {trace}")
    messages.note("*** Benchmark ends ***")


def _milliseconds(action: Callable[..., object], *arguments: object) -> float:
    backend, start = current_backend(), perf_counter()
    action(*arguments)
    backend.synchronize()
    return (perf_counter() - start) * 1000


def _time_layers(net: Engine, iterations: int) -> list[LayerTime]:
    layers = net.layers

    def one_pass() -> tuple[list[float], list[float]]:
        forward = [_milliseconds(net.forward_alone, layer) for layer in layers]
        backward = [
            _milliseconds(net.backward_alone, layer) if layer.needs_backward else 0.0
            for layer in reversed(layers)
        ]
        return forward, backward[::-1]

    messages.note("Performing Forward")
    for layer in tracked(layers, "Compiling layers"):
        net.forward_alone(layer)
    messages.note(f"Initial loss: {net.loss(net.whole):g}")
    messages.note("Performing Backward")
    for layer in tracked([x for x in reversed(layers) if x.needs_backward], "Compiling layers"):
        net.backward_alone(layer)

    messages.note("*** Benchmark begins ***")
    messages.note(f"Testing for {iterations} iterations.")
    passes = []
    for number in tracked(range(1, iterations + 1), "Timing layers"):
        passes.append(one_pass())
        elapsed = sum(map(sum, passes[-1]))
        messages.log_only(f"Iteration: {number} forward-backward time: {elapsed:g} ms.")
    forward, backward = (
        [sum(times) / iterations for times in zip(*direction, strict=True)]
        for direction in zip(*passes, strict=True)
    )
    times = list(map(LayerTime, layers, forward, backward))
    if not on_terminal():  # for scripts; the table has the same figures
        messages.result("Average time per layer: ")
        for layer, ahead, back in times:
            messages.result(f"{layer.name:>10}\tforward: {ahead:g} ms.")
            messages.result(f"{layer.name:>10}\tbackward: {back:g} ms.")
    messages.result(f"Average Forward pass: {sum(forward):g} ms.")
    messages.result(f"Average Backward pass: {sum(backward):g} ms.")
    messages.result(f"Average Forward-Backward: {sum(forward + backward):g} ms.")
    messages.result(f"Total Time: {sum(forward + backward) * iterations:g} ms.")
    return times


def _time_fused(net: Engine, iterations: int) -> None:
    # The names differ from Caffe's in case too, so that scripts which search for those find one.
    passes: dict[str, Callable[[], object]] = {"forward pass": lambda: net.forward(net.whole)}
    if any(layer.needs_backward for layer in net.layers):
        passes["forward and backward"] = lambda: net.forward_backward(accumulate=False)
    for name, run in passes.items():
        _milliseconds(run)  # compiles
        mean = sum(_milliseconds(run) for _ in tracked(range(iterations), "Timing")) / iterations
        messages.result(f"Fused {name}: {mean:g} ms.")


def _time_kernels(net: Engine, iterations: int) -> Profile | None:
    """Only on the CPU."""
    backend = current_backend()
    if not isinstance(backend, CpuBackend):
        return None
    timer, backward = TimingBackend(backend), any(layer.needs_backward for layer in net.layers)
    for number in tracked(range(iterations + 1), "Timing kernels"):
        if backward:
            net.forward_backward(accumulate=False, backend=timer)
        else:
            net.forward(net.whole, backend=timer)
        if not number:  # it compiled, and packed the weights
            timer.restart()
    scope = "forward and backward" if backward else "a forward pass"
    messages.result(f"Each layer alone, and then its kernels when fused, for {scope}:")
    return Profile(timer.timings, iterations)

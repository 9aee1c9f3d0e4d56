"""`dragonlite time`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Annotated

import numpy as np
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
from dragonlite.cli.time_table import LayerTime, node_table, time_table, tracks
from dragonlite.errors import ArgumentError
from dragonlite.report.chrome_trace import Span, write_trace
from dragonlite.report.profile import Profile
from dragonlite.runtime.function import internals_of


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
        _time_onnx(model, given_shapes(shapes), precision, iterations, trace)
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
    _save_trace(tracks(times, profile), trace)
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
    # These names are in lower case, so that a script which greps for Caffe's lines skips them.
    _time_pass("forward pass", lambda: net.forward(net.whole), iterations)
    if any(layer.needs_backward for layer in net.layers):
        _time_pass(
            "forward and backward", lambda: net.forward_backward(accumulate=False), iterations
        )


def _time_kernels(net: Engine, iterations: int) -> Profile | None:
    """The time of each kernel of the fused net, or None if it does not run on the CPU."""
    backend = current_backend()
    if not isinstance(backend, CpuBackend):
        return None
    backward = any(layer.needs_backward for layer in net.layers)

    def one_pass(timer: TimingBackend) -> None:
        if backward:
            net.forward_backward(accumulate=False, backend=timer)
        else:
            net.forward(net.whole, backend=timer)

    profile = _profile(one_pass, backend, iterations)
    scope = "forward and backward" if backward else "a forward pass"
    messages.result(f"Each layer alone, and then its kernels when fused, for {scope}:")
    return profile


def _time_onnx(
    path: str, shapes: Mapping[str, Sequence[int]], precision: str, iterations: int, trace: str
) -> None:
    model = onnx_files.loaded(path)
    shapes = onnx_files.typical_shapes(model, shapes)
    call, rng = onnx_files.as_function(model, precision, shapes), np.random.default_rng(0)
    arrays = [rng.random(shapes[port.name]).astype(port.dtype) for port in model.inputs]
    _time_pass("forward pass", lambda: call(*arrays), iterations)
    if isinstance(call.backend, CpuBackend):
        profile = _profile(internals_of(call).graph.declared_form().run, call.backend, iterations)
        for line in node_table(profile):
            messages.result(line)
        _save_trace({"Fused": profile.spans}, trace)
    elif trace:
        raise ArgumentError(
            "an ONNX model's kernels are traced only on the CPU", fix="drop --trace"
        )


def _time_pass(name: str, run: Callable[[], object], iterations: int) -> None:
    _milliseconds(run)  # compiles
    mean = sum(_milliseconds(run) for _ in tracked(range(iterations), "Timing")) / iterations
    messages.result(f"Fused {name}: {mean:g} ms.")


def _profile(
    one_pass: Callable[[TimingBackend], object], backend: CpuBackend, iterations: int
) -> Profile:
    timer = TimingBackend(backend)
    for number in tracked(range(iterations + 1), "Timing kernels"):
        one_pass(timer)
        if not number:  # the first pass also compiles, and packs the weights
            timer.restart()
    return Profile(timer.timings, iterations)


def _save_trace(spans: dict[str, list[Span]], path: str) -> None:
    if path:
        write_trace(spans, path)
        messages.result(f"Wrote {path}")

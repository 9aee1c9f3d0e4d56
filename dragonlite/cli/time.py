"""`dragonlite time`."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from time import perf_counter
from typing import Annotated

import typer

from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.caffe import TEST, TRAIN, Net
from dragonlite.caffe.mode import current_backend
from dragonlite.cli import flags, messages
from dragonlite.cli.device import choose_device
from dragonlite.cli.model import Iterations, Model, load_net


class Phase(StrEnum):
    TRAIN = "TRAIN"
    TEST = "TEST"


def time(
    model: Model,
    iterations: Iterations = 50,
    phase: Annotated[Phase, typer.Option(case_sensitive=False, help="The net's phase.")] = (
        Phase.TRAIN
    ),
    weights: flags.Weights = "",
    gpu: flags.Gpu = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
) -> None:
    """Time a net layer by layer, as Caffe does, and then fused, as it normally runs."""
    choose_device(gpu)
    net = load_net(model, TRAIN if phase is Phase.TRAIN else TEST, weights, level, stage)
    _time_layers(net, iterations)
    _time_fused(net, iterations)
    messages.note("*** Benchmark ends ***")


def _milliseconds(action: Callable[..., object], *arguments: object) -> float:
    backend, start = current_backend(), perf_counter()
    action(*arguments)
    if isinstance(backend, CudaBackend):
        backend.gpu.stream.synchronize()
    return (perf_counter() - start) * 1000


def _time_layers(net: Net, iterations: int) -> None:
    layers, backend = net._assembly.layers, current_backend()

    def one_pass() -> tuple[list[float], list[float]]:
        forward = [_milliseconds(layer.forward, backend) for layer in layers]
        backward = [
            _milliseconds(layer.backward, backend) if layer.needs_backward else 0.0
            for layer in reversed(layers)
        ]
        return forward, backward[::-1]

    messages.note("Performing Forward")
    for layer in layers:  # this compiles, and so does the first backward pass
        layer.forward(backend)
    messages.note(f"Initial loss: {net._runner.loss(0, len(layers) - 1):g}")
    messages.note("Performing Backward")
    one_pass()

    messages.note("*** Benchmark begins ***")
    messages.note(f"Testing for {iterations} iterations.")
    passes = []
    for number in range(1, iterations + 1):
        passes.append(one_pass())
        elapsed = sum(map(sum, passes[-1]))
        messages.note(f"Iteration: {number} forward-backward time: {elapsed:g} ms.")
    forward, backward = (
        [sum(times) / iterations for times in zip(*direction, strict=True)]
        for direction in zip(*passes, strict=True)
    )
    messages.result("Average time per layer: ")
    for layer, ahead, back in zip(layers, forward, backward, strict=True):
        messages.result(f"{layer.name:>10}\tforward: {ahead:g} ms.")
        messages.result(f"{layer.name:>10}\tbackward: {back:g} ms.")
    messages.result(f"Average Forward pass: {sum(forward):g} ms.")
    messages.result(f"Average Backward pass: {sum(backward):g} ms.")
    messages.result(f"Average Forward-Backward: {sum(forward + backward):g} ms.")
    messages.result(f"Total Time: {sum(forward + backward) * iterations:g} ms.")


def _time_fused(net: Net, iterations: int) -> None:
    # The names differ from Caffe's in case too, so that scripts which search for those find one.
    passes: dict[str, Callable[[], object]] = {
        "forward pass": lambda: net._runner.forward(0, len(net.layers) - 1)
    }
    if any(layer.needs_backward for layer in net._assembly.layers):
        passes["forward and backward"] = lambda: net._runner.forward_backward(accumulate=False)
    for name, run in passes.items():
        _milliseconds(run)  # compiles
        mean = sum(_milliseconds(run) for _ in range(iterations)) / iterations
        messages.result(f"Fused {name}: {mean:g} ms.")

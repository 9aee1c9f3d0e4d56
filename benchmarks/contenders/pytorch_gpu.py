"""PyTorch training on a GPU, on one batch that stays there."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Workload

from contenders.pytorch import Net

# What PyTorch asks for before a capture.
_EAGER_STEPS = 3


def _graphed(step: Callable[[], Tensor], sgd: torch.optim.Optimizer) -> Callable[[], Tensor]:
    """`step` as one CUDA graph, after a few eager steps on a side stream. All steps count."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    taken, loss = 0, None

    def run() -> Tensor:
        nonlocal taken, loss
        taken += 1
        if taken <= _EAGER_STEPS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                loss = step()
            torch.cuda.current_stream().wait_stream(side)
            return loss
        if taken == _EAGER_STEPS + 1:
            sgd.zero_grad()
            with torch.cuda.graph(graph):
                loss = step()
        graph.replay()
        return loss

    return run


def build(
    workload: Workload,
    precision: str,
    channels_last: bool,
    compiled: bool = False,
    graphed: bool = False,
) -> Callable[[int], float]:
    """A function that takes so many steps. Beside the simulated GPU, they run on the CPU."""
    if precision != "default":  # which is tf32 for convolutions alone
        tf32 = precision != "float32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    device = "cpu" if "CUDA_ON_HOST" in os.environ else "cuda"
    torch.backends.cudnn.benchmark = True
    # Building runs the net on the CPU, so a small batch saves time.
    net = Net(replace(workload, shape=(2, *workload.shape[1:])), channels_last)
    inputs = net.move(device, workload.batches(1)[0])
    forward = torch.compile(net.forward) if compiled else net.forward
    sgd = torch.optim.SGD(
        net.parameters, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )

    def step() -> Tensor:
        sgd.zero_grad()
        # A graph cannot be captured with autocast's cache of weights.
        with torch.autocast(device, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
            loss = forward(inputs)["loss"]
        torch.autograd.backward(loss)
        sgd.step()
        return loss.detach()

    run = _graphed(step, sgd) if graphed else step

    def train(steps: int) -> float:
        for _ in range(steps - 1):
            run()
        return run().item()

    return train

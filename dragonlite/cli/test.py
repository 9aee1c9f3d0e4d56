"""`dragonlite test`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.base.progress import tracked
from dragonlite.caffe import TEST
from dragonlite.caffe.solving.testing import Tally, forward, outputs_of
from dragonlite.cli import flags, messages
from dragonlite.cli.device import choose_device
from dragonlite.cli.model import Iterations, Model, load_net
from dragonlite.errors import NetError


def test(
    model: Model,
    weights: flags.Weights,
    iterations: Iterations = 50,
    gpu: flags.Gpu = "",
    precision: flags.Precision = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
    ap_version: Annotated[
        flags.ApVersion, typer.Option("--ap_version", help="How a detector's mAP is worked out.")
    ] = flags.ApVersion.INTEGRAL,
) -> None:
    """Score a trained net: each output's mean. A log also gets its value for every batch."""
    if not flags.comma_list(weights):
        raise NetError("--weights is empty", fix="name the .caffemodel to score")
    choose_device(gpu)
    net = load_net(model, TEST, weights, level, stage, precision, fork)
    messages.note(f"Running for {iterations} iterations.")
    loss, tally = 0.0, Tally(net, ap_version)
    for batch in tracked(range(iterations), "Testing"):
        loss += forward(net)
        for output in tally.add():
            messages.log_only(f"Batch {batch}, {output}")
    messages.result(f"Loss: {loss / iterations:g}")
    for output in outputs_of(net, tally.figures(iterations)[0]):
        messages.result(str(output))

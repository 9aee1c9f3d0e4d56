"""`dragonlite test`."""

from __future__ import annotations

import numpy as np

from dragonlite.base.progress import tracked
from dragonlite.caffe import TEST
from dragonlite.caffe.solving.progress import Output
from dragonlite.caffe.solving.testing import forward
from dragonlite.cli import flags, messages
from dragonlite.cli.device import choose_device
from dragonlite.cli.model import Iterations, Model, load_net
from dragonlite.errors import NetError, ShapeError


def test(
    model: Model,
    weights: flags.Weights,
    iterations: Iterations = 50,
    gpu: flags.Gpu = "",
    precision: flags.Precision = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
) -> None:
    """Score a trained net: each output's mean. A log also gets its value for every batch."""
    if not flags.comma_list(weights):
        raise NetError("--weights is empty", fix="name the .caffemodel to score")
    choose_device(gpu)
    net = load_net(model, TEST, weights, level, stage, precision)
    messages.note(f"Running for {iterations} iterations.")
    loss, sums = 0.0, {}
    for batch in tracked(range(iterations), "Testing"):
        loss += forward(net)
        for name in net.outputs:
            values = net.blobs[name].data_storage.read().ravel()
            if name not in sums:
                sums[name] = np.zeros(values.size)
            if sums[name].size != values.size:
                raise ShapeError(
                    f"output {name!r} has {values.size} values in batch {batch}, but had"
                    f" {sums[name].size}, so it has no mean",
                    fix="reduce it to a fixed size, or end it with a Silence layer",
                )
            sums[name] += values
            for value in values.tolist():
                messages.log_only(f"Batch {batch}, {name} = {value:g}")
    messages.result(f"Loss: {loss / iterations:g}")
    for name, totals in sums.items():
        for total in totals.tolist():
            messages.result(str(Output(name, total / iterations, net.blob_loss_weights[name])))

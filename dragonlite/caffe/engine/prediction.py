"""What a net says of a batch: the scores that its first loss reads, and the sum of its losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.blob import Blob
from dragonlite.errors import NetError
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Prediction


def predict(
    net: Assembly,
    call: Callable[..., list[Tensor]],
    feeds: Sequence[Blob],
    inputs: Sequence[Tensor],
    labels: Tensor,
) -> Prediction:
    """The graph of a net's scores and loss for a batch.

    `call` calls the net on tensors. The labels go to the feed after the inputs, if there is one.
    """
    if len(feeds) - len(inputs) not in (0, 1):
        raise NetError(
            f"a batch has {len(inputs)} inputs and the labels, "
            f"but the net takes {[blob.name for blob in feeds]}",
            fix="make x a tuple with an array for each of those before the labels",
        )
    losses = {
        top: weight
        for layer in net.layers
        for top, weight in zip(layer.tops, layer.loss_weights, strict=True)
        if weight
    }
    first = next((layer for layer in net.layers if layer.kind.loss), None)
    first = first or next((x for x in net.layers if any(x.loss_weights) and x.bottoms), None)
    scored = first.bottoms[0] if first else net.outputs[0]
    scores, *values = call(*[*inputs, labels][: len(feeds)], outputs=[scored, *losses])
    terms = [x.sum() * weight for x, weight in zip(values, losses.values(), strict=True)]
    loss = sum(terms[1:], terms[0]) if terms else None

    time_first = any(layer.kind.recurrent for layer in net.layers)
    class_axis, ignored = -1 if time_first else 1, None
    if first and first.kind.softmax:
        class_axis = first.spec.proto.softmax_param.axis
    if first and first.spec.proto.loss_param.HasField("ignore_label"):
        ignored = first.spec.proto.loss_param.ignore_label
    return Prediction(scores, loss, class_axis, 0 if time_first else 1, ignored)

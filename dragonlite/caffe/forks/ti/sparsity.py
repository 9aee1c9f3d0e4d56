"""TI's gradual pruning of convolutions, which its solver's `sparsity_*` fields describe."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.memory import Array
from dragonlite.proto import Message

# A layer's sparsity may exceed the net's target by _OVERSHOOT, but never goes above _MOST.
_OVERSHOOT, _MOST = 0.15, 0.95
# A convolution is pruned half as much if its inputs or its outputs are fewer than this, and not
# at all if both are.
_WIDE = 32


def filters_of(layers: Sequence[NetLayer]) -> list[NetLayer]:
    return [layer for layer in layers if layer.type == "Convolution"]


def prune(layers: Sequence[NetLayer], p: Message, iteration: int) -> None:
    """After the update of this iteration, set the smallest weights of each filter to 0 if due."""
    step, start = p.sparsity_step_iter, p.sparsity_start_iter
    if p.sparsity_target <= 0 or iteration < start or iteration % step:
        return
    share = p.sparsity_start_factor + p.sparsity_step_factor * ((iteration - start) // step)
    counted = [
        layer.blobs[0].data_storage.read()
        for layer, following in zip(layers, [*(x.type for x in layers[1:]), ""], strict=True)
        if layer.type == "Convolution" and following not in ("Softmax", "SoftmaxWithLoss")
    ]
    achieved = sum(np.count_nonzero(x == 0) for x in counted) / max(sum(x.size for x in counted), 1)
    if achieved >= p.sparsity_target or share > min(p.sparsity_target + _OVERSHOOT, _MOST):
        return
    for layer in filters_of(layers):
        storage, group = layer.blobs[0].data_storage, layer.spec.proto.convolution_param.group
        outputs, inputs, *kernel = storage.shape
        sides = outputs, inputs * group
        if max(sides) >= _WIDE and group < outputs and min(kernel, default=0) > 2:
            rows = storage.read().reshape(outputs, -1)
            storage.write(
                _pruned(rows, share if min(sides) >= _WIDE else share / 2, p).reshape(storage.shape)
            )


def _pruned(rows: Array, share: float, p: Message) -> Array:
    """`rows` with up to `share` of each row's weights set to 0: the smallest, if below a limit."""
    sizes = np.abs(rows)
    limit = np.minimum(
        sizes.max(1, keepdims=True) * min(p.sparsity_threshold_maxratio, 1),
        p.sparsity_threshold_value_max,
    )
    ranks = sizes.argsort(1, kind="stable").argsort(1)
    return np.where((ranks < int(share * rows.shape[1])) & (sizes < limit), 0, rows)

"""Self-normalising nets: the scaled ELU, and the dropout that goes with it."""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.random import uniform


@layer("SeLu", bottoms=1, tops=1)
def selu(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.selu_param
    return ops.elu(x, p.alpha) * float(getattr(p, "lambda"))


@layer("SeLuDropout", bottoms=1, tops=1)
def selu_dropout(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.selu_dropout_param
    if not 0 <= (ratio := p.dropout_ratio) < 1:
        raise ctx.error(
            f"dropout_ratio is {ratio:g}",
            "selu_dropout_param.dropout_ratio",
            "use 0 or more, and under 1",
        )
    if not ctx.training:
        return x
    kept = ops.where(uniform(ctx.random_stream(), x.shape) >= ratio, x, p.alpha)
    y: Tensor = (kept - ratio * p.alpha) / math.sqrt((1 - ratio) * (1 + p.alpha**2 * ratio))
    return y

"""The Filter layer, whose tops have as many samples as its last bottom selects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.errors import ShapeError
from dragonlite.graph.multiple import Item, ItemGradients
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along


class Filter(LayerOp):
    """Keeps the samples of each input whose entry in the last input, the selector, is not zero.

    Its last result is the indices of those samples, which the gradient needs.
    """

    sized_by_reshape = True

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        if any(shape[:1] != (math.prod(shapes[-1]),) for shape in shapes):
            raise ShapeError(
                f"its bottoms have shapes {list(shapes)}",
                fix="make the last bottom one number for each sample of the others",
            )
        return shapes[:-1]  # while the net is being built, later layers are sized for every sample

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        count = symbol("the count of selected samples")
        return [*(Spec((count, *x.shape[1:]), x.dtype) for x in inputs[:-1]), Spec((count,), INT64)]

    def reference(self, *inputs: Array) -> Any:
        self.initial_shapes(*(x.shape for x in inputs))
        selected = np.flatnonzero(inputs[-1])
        return [*(x[selected] for x in inputs[:-1]), selected]

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        gradients = list(super().grad(dy, y, *inputs))
        selected = Item(len(inputs) - 1)(y)
        for index, diff in dy.items():
            scatter = ScatterAdd(0, inputs[index].shape[0])
            gradients[index] = scatter(diff, along(selected, 0, diff.ndim))
        return gradients

    def backward(
        self, diffs: Sequence[Array], results: Sequence[Array], shapes: Sequence[tuple[int, ...]]
    ) -> Sequence[Array]:
        gradients = [np.zeros(shape, np.float32) for shape in shapes[:-1]]
        for gradient, diff in zip(gradients, diffs, strict=True):
            gradient[results[-1]] = diff
        return gradients


@layer("Filter", bottoms=(2, None), tops=(1, None), kind="operator")
def filter_samples(ctx: LayerContext) -> Filter:
    if len(ctx.proto.top) != len(ctx.proto.bottom) - 1:
        raise ctx.error("it needs a top for each bottom but the last", "top", "add or remove tops")
    if set(ctx.proto.top) & set(ctx.proto.bottom):
        raise ctx.error("it cannot work in place", "top", "give its tops names of their own")
    return Filter()

"""Joins nodes into the operators that readers and runtimes expect: Conv with bias, Gemm, PRelu."""

from __future__ import annotations

from collections import Counter

import numpy as np

from dragonlite.core.dtypes import is_float
from dragonlite.core.memory import Array
from dragonlite.onnx.graph import OnnxGraph, OnnxNode, OnnxValue


def use_idioms(body: OnnxGraph) -> None:
    """Fuse nodes of `body` in place. A fused node takes over the work of its input's node."""
    body.prune()
    uses = Counter([*body.outputs, *(x for node in body.nodes for x in node.reads())])
    makers = {y: node for node in body.nodes for y in node.outputs}
    for node in body.nodes:
        if node.kind in ("Add", "Sub", "Mul"):
            x, other = node.inputs
            if x in makers and uses[x] == 1 and other.array is not None:
                _absorb(node, makers[x], other.array)
        elif node.kind == "Where":
            _prelu(node, makers)
    body.prune()


def _absorb(node: OnnxNode, maker: OnnxNode, constant: Array) -> None:
    """Fold a gain or a shift for each output channel, as of a batch normalisation, into weights."""
    has_weights = maker.kind in ("Conv", "ConvTranspose", "MatMul", "Gemm")
    if not has_weights or not is_float(constant.dtype):
        return
    x, weights, *given = maker.inputs
    filters, biases = weights.array, [bias.array for bias in given if bias.array is not None]
    is_product = maker.kind in ("MatMul", "Gemm")
    if filters is None or (is_product and filters.ndim != 2):
        return
    groups = maker.attributes.get("group", 1)
    count = len(filters) if maker.kind == "Conv" else filters.shape[1] * groups
    per_channel = (1, count) + (1,) * (filters.ndim - 2)
    if constant.shape not in ((), per_channel) or not np.isfinite(constant).all():
        return
    values = np.broadcast_to(constant, per_channel).ravel()
    if node.kind == "Mul":
        if maker.kind == "Conv":
            filters = (filters.T * values).T
        elif groups == 1:
            filters = filters * values.reshape(per_channel)
        else:
            return
        weights = OnnxValue(weights.name, weights.dtype, filters)
        biases = [b * values for b in biases]
    else:
        biases = [sum(biases, values if node.kind == "Add" else -values)]
    name = given[0].name if given else node.inputs[1].name
    node.kind, node.attributes = "Gemm" if is_product else maker.kind, maker.attributes
    node.inputs = [x, weights, *(OnnxValue(name, weights.dtype, bias) for bias in biases)]
    node.outputs[0].name = maker.outputs[0].name.replace("MatMul", "Gemm")


def _prelu(node: OnnxNode, makers: dict[OnnxValue, OnnxNode]) -> None:
    """Turn `where(0 < x, x, x * slope)` after a convolution or a product into PRelu."""
    condition, x, otherwise = node.inputs
    test, scaled = makers.get(condition), makers.get(otherwise)
    if not (test and scaled and (test.kind, scaled.kind) == ("Less", "Mul")):
        return
    zero, slope = test.inputs[0].array, scaled.inputs[1]
    on_x = test.inputs[1] is x and scaled.inputs[0] is x and is_float(x.dtype)
    # PRelu cannot broadcast x, which a convolution or a product would never need.
    whole = x in makers and makers[x].kind in ("Conv", "ConvTranspose", "Gemm")
    if on_x and whole and zero is not None and zero.shape == () and zero == 0:
        bias = makers[x].inputs[2:]
        sizes = {1, *(len(b.array) for b in bias if b.array is not None)}
        if slope.array is not None and _channels(slope.array) in sizes:
            node.kind, node.inputs = "PRelu", [x, slope]
            node.outputs[0].name = node.outputs[0].name.replace("Where", "PRelu")


def _channels(slopes: Array) -> int | None:
    """How many slopes there are, or None if they lie along an axis other than the channels."""
    return slopes.size if slopes.size == 1 or slopes.shape[1:2] == (slopes.size,) else None

"""A small GPT, scripted in DragonLite."""

from __future__ import annotations

import math
from contextlib import nullcontext

from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Gpt, Step

import dragonlite as dg
from dragonlite import ops


def build(gpt: Gpt, recompute: bool = False) -> Step:
    w = {name: dg.shared(values, name) for name, values in gpt.weights().items()}

    def dense(x: dg.Tensor, name: str) -> dg.Tensor:
        return ops.fully_connected(x, w[f"{name}.weight"], w[f"{name}.bias"], axis=2)

    def norm(x: dg.Tensor, name: str) -> dg.Tensor:
        return ops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def gelu(x: dg.Tensor) -> dg.Tensor:
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    tokens, labels = (dg.Tensor(shape=(None, gpt.length), dtype="int64") for _ in range(2))
    x = ops.take(w["tokens"], tokens) + w["places"]
    for block in range(gpt.blocks):
        mixed = dense(norm(x, f"{block}.norm1"), f"{block}.qkv")
        by_head = mixed.reshape((-1, gpt.length, 3, gpt.heads, gpt.width // gpt.heads))
        q, k, v = (by_head[:, :, i].transpose((0, 2, 1, 3)) for i in range(3))
        seen = ops.attention(q, k, v, causal=True).transpose((0, 2, 1, 3))
        x = x + dense(seen.reshape(x.shape), f"{block}.out")
        x = x + dense(gelu(dense(norm(x, f"{block}.norm2"), f"{block}.up")), f"{block}.down")
    loss = ops.softmax_cross_entropy(dense(norm(x, "norm"), "head"), labels, axis=2)

    sgd = dg.updaters.SGD(LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY)
    for pair in zip(w.values(), dg.grad(loss, list(w.values())), strict=True):
        sgd.append(pair)
    narrow = dg.precision_scope("bfloat16") if gpt.precision == "bfloat16" else nullcontext()
    with narrow, dg.recompute_scope(recompute):
        train = dg.function([tokens, labels], loss, updater=sgd)
    return lambda batch: {"loss": train(batch["data"], batch["label"])}

"""A small GPT in PyTorch, with its fused attention and its fused SGD."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F
from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Blobs, Gpt, Step


def build(gpt: Gpt, channels_last: bool, compiled: bool = False) -> Step:
    """It has no images, so `channels_last` changes nothing."""
    w = {name: torch.tensor(values, requires_grad=True) for name, values in gpt.weights().items()}

    def dense(x: Tensor, name: str) -> Tensor:
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, (gpt.width,), w[f"{name}.weight"], w[f"{name}.bias"])

    def forward(tokens: Tensor, labels: Tensor) -> Tensor:
        x = F.embedding(tokens, w["tokens"]) + w["places"]
        for block in range(gpt.blocks):
            mixed = dense(norm(x, f"{block}.norm1"), f"{block}.qkv")
            q, k, v = mixed.unflatten(2, (3, gpt.heads, -1)).permute(2, 0, 3, 1, 4)
            seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(seen.transpose(1, 2).flatten(2), f"{block}.out")
            hidden = F.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.up"), approximate="tanh")
            x = x + dense(hidden, f"{block}.down")
        return F.cross_entropy(dense(norm(x, "norm"), "head").flatten(0, 1), labels.flatten())

    run = torch.compile(forward) if compiled else forward
    sgd = torch.optim.SGD(
        w.values(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=gpt.precision == "bfloat16")

    def train(batch: Blobs) -> Blobs:
        sgd.zero_grad()
        with autocast:
            loss = run(*(torch.from_numpy(batch[name]) for name in ("data", "label")))
        loss.backward()
        sgd.step()
        return {"loss": loss.detach().numpy()}

    return train

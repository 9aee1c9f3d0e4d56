"""Time a step of SGD that reads a few rows of a large embedding, beside PyTorch's sparse one."""

from __future__ import annotations

from statistics import median

import numpy as np
import torch
from timing import describe_machine, time_round
from workloads import Blobs, Step

import dragonlite as dg

ROWS, WIDTH, READ = 1_000_000, 64, 256
RATE, ROUNDS = 0.1, 7


def ours(values: np.ndarray) -> Step:
    table, words = dg.shared(values, "table"), dg.Tensor("words", (None,), "int64")
    loss = dg.ops.square(dg.ops.take(table, words)).sum()
    sgd = dg.updaters.SGD(RATE, momentum=0)
    sgd.append((table, dg.grad(loss, table)))
    step = dg.function(words, loss, updater=sgd)
    return lambda batch: {"loss": step(batch["words"])}


def pytorch(values: np.ndarray) -> Step:
    table = torch.nn.Embedding.from_pretrained(torch.tensor(values), freeze=False, sparse=True)
    sgd = torch.optim.SGD(table.parameters(), RATE)

    def step(batch: Blobs) -> Blobs:
        sgd.zero_grad()
        loss = table(torch.from_numpy(batch["words"])).square().sum()
        loss.backward()
        sgd.step()
        return {"loss": loss.detach().numpy()}

    return step


def main() -> None:
    print(describe_machine(["dragonlite", "torch"]))
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, WIDTH), np.float32)
    batches = [{"words": rng.integers(ROWS, size=READ)} for _ in range(16)]
    steps = {"dragonlite": ours(values), "torch": pytorch(values)}
    losses = [[step(batches[0])["loss"] for _ in range(3)] for step in steps.values()]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    rounds = [[time_round(step, batches) for step in steps.values()] for _ in range(ROUNDS)]
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"  {name:12}{1000 * median(times):8.2f} ms a step")


if __name__ == "__main__":
    main()

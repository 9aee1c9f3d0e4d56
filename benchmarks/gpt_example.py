"""Time the training step of examples/gpt.py against the same model in PyTorch."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine, race
from torch import nn
from workloads import Blobs, Step

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "gpt.py"))
CONTEXT, WIDTH, ALPHABET, LEAST_RATIO = EXAMPLE["CONTEXT"], EXAMPLE["WIDTH"], 90, 1.5


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(ALPHABET, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, EXAMPLE["HEADS"], 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(EXAMPLE["BLOCKS"])
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET)
        self.future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.places.weight
        for block in self.blocks:
            x = block(x, self.future, is_causal=True)
        return self.head(self.norm(x))


def torch_step(state: Blobs) -> Step:
    model = GPT()
    model.load_state_dict({key: torch.from_numpy(x) for key, x in state.items()})
    adam = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.1, fused=True)

    def step(batch: Blobs) -> Blobs:
        rows = torch.from_numpy(batch["rows"])
        loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        return {"loss": loss.detach().numpy()}

    return step


def main() -> int:
    print(describe_machine(["dragonlite", "torch"]))
    rows = np.random.default_rng(0).integers(0, ALPHABET, (4, EXAMPLE["BATCH"], CONTEXT + 1))
    model = EXAMPLE["GPT"](ALPHABET)
    ours = EXAMPLE["training_step"](model, 1000)
    steps = {
        "torch": torch_step(model.state_dict()),
        "dragonlite": lambda batch: {"loss": ours(**batch)},
    }
    return int(not race(steps, [{"rows": batch} for batch in rows], LEAST_RATIO))


if __name__ == "__main__":
    sys.exit(main())

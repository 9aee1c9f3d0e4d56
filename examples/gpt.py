"""Train a small GPT on Newton's Opticks, character by character, and have it write."""

import argparse
from pathlib import Path

import numpy as np

import dragonlite as dg
from dragonlite import nn, ops, schedules

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 128, 128, 4, 3, 16


class GPT(nn.Model):
    def __init__(self, alphabet_size: int):
        self.tokens = nn.Embedding(alphabet_size, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModelList(nn.TransformerBlock(WIDTH, HEADS) for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, alphabet_size)

    def build(self, tokens: dg.Tensor, cache: nn.KeyValueCache | None = None) -> dg.Tensor:
        places = cache.positions(tokens) if cache else ops.arange(tokens.shape[1])
        x = self.tokens(tokens) + self.places(places)
        for block in self.blocks:
            x = block(x, causal=True, cache=cache)
        return self.head(self.norm(x))


def training_step(model: GPT, steps: int):
    """A function from rows of CONTEXT + 1 characters to their loss."""
    rows = dg.Tensor("rows", (None, CONTEXT + 1), "int64")
    loss = ops.softmax_cross_entropy(model(rows[:, :-1]), rows[:, 1:], axis=-1)
    schedule = schedules.WarmUp(steps // 20, then=schedules.Cosine(steps, floor=0.1))
    adam = dg.updaters.AdamW(0.005, weight_decay=0.1, clip_gradient=1, schedule=schedule)
    return dg.function(rows, loss, updater=adam.minimize(loss, model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps

    text = (Path(__file__).resolve().parent / "opticks" / "opticks.txt").read_text("utf-8")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)
    dg.set_random_seed(1)
    model, rng = GPT(len(alphabet)), np.random.default_rng(1)
    step = training_step(model, steps)
    for done in range(1, steps + 1):
        loss = step(windows[rng.integers(len(windows), size=BATCH)])
        if done % 100 == 0 or done == steps:
            print(f"step {done:>4}   loss {loss:.3f}", flush=True)

    # With the cache, each call reads only the characters that are new.
    new, cache = dg.Tensor("new", (1, None), "int64"), nn.KeyValueCache(CONTEXT)
    guess = dg.function(new, ops.multinomial(model(new, cache)[:, -1] / 0.6), phase="TEST")
    for start in "The Rays of Light ", "And therefore ":
        cache.reset()
        written = [np.searchsorted(alphabet, [list(start)])]
        while cache.length < CONTEXT:
            written.append(guess(written[-1]))
        print("\n" + "".join(alphabet[np.hstack(written)[0]]))


if __name__ == "__main__":
    main()

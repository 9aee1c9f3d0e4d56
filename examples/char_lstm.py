"""Teach an LSTM to predict Newton's Opticks, character by character. Needs the plot extra."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import dragonlite as dg
from dragonlite import nn, ops, train

STEPS, BATCH, EMBEDDING = 64, 32, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--hidden", type=int, default=128, help="the LSTM's width")
parser.add_argument("--out", default="char_lstm_", help="the start of the output files' names")
arguments = parser.parse_args()

text = (Path(__file__).resolve().parent / "opticks" / "opticks.txt").read_text("utf-8")
alphabet = dict(enumerate(sorted(set(text))))
codes = train.invert_dict(alphabet)


def batches(part: str) -> train.Batcher:
    """Runs of characters, and the character after each."""
    numbers = np.array([codes[character] for character in part])
    end = (len(numbers) - 1) // STEPS * STEPS
    x, y = numbers[:end].reshape(-1, STEPS), numbers[1 : end + 1].reshape(-1, STEPS)
    return train.Batcher(x, y, BATCH, shuffle=True)


class Writer(nn.Model):
    def __init__(self, hidden: int):
        self.embedding = dg.Tensor("embedding", (len(alphabet), EMBEDDING)).Normal()
        self.lstm = nn.LSTM(EMBEDDING, hidden)
        self.output = nn.Dense(hidden, len(alphabet), axis=-1)

    def build(self, x: dg.Tensor) -> dg.Tensor:
        # Batches are (batch, steps), and the LSTM wants time first.
        states = self.lstm(ops.take(self.embedding, x.T), required_hidden=False)
        return self.output(states.transpose((1, 0, 2)))


dg.set_random_seed(1)
model, adam = Writer(arguments.hidden), dg.updaters.Adam(base_lr=0.01)
training, validation = batches(text[: len(text) * 9 // 10]), batches(text[len(text) * 9 // 10 :])
reach = {"untrained": train.time_grads(model, model.lstm, validation)}

saver = train.SaveManager(arguments.out)
for epoch in range(1, arguments.epochs + 1):
    tl, ta = train.run_data(model, adam, training, trainable=True, grad_clip=100)
    vl, va = train.run_data(model, adam, validation, min_context=8)
    print(f"epoch {epoch:>2}   loss {tl:.3f}   validation loss {vl:.3f}, accuracy {va:.1%}")
    saver.update(model, tl, ta, vl, va)
saver.load(model)  # the best epoch's weights
print(f"Best validation loss: {min(saver.vl):.3f}")

reach["trained"] = train.time_grads(model, model.lstm, validation)
figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
for name, gradients in reach.items():
    axes.semilogy([train.norm(gradient) for gradient in reversed(gradients)], label=name)
axes.set(title="How far back the last character's loss reaches", xlabel="steps back")
axes.set(ylabel="norm of the gradient at h, per element")
axes.legend()
figure.savefig(f"{arguments.out}gradients.png")
print(f"Wrote {arguments.out}gradients.png")

x = dg.Tensor("x", (1, None), "int64")
odds = dg.function(x, ops.softmax(model(x)[0, -1] / 0.6, axis=0))  # below 1, it takes fewer risks
generator, written = np.random.default_rng(1), "The Rays of Light "
while len(written) < 300:
    chances = odds([[codes[character] for character in written[-STEPS:]]])
    written += alphabet[generator.choice(len(alphabet), p=chances)]
print(f"\n{written}")

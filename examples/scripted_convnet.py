"""Train a convnet on the Fashion-MNIST sample, scripted with tensors instead of a prototxt."""

import argparse

import numpy as np
from fashion_sample import load

import dragonlite as dg
from dragonlite import nn, ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8)
epochs = parser.parse_args().epochs


def block(inputs: int, outputs: int) -> nn.Model:
    convolution = nn.Conv2d(inputs, outputs, 3, pad=1, bias=False)
    return nn.Sequential(
        convolution, nn.BatchNorm(outputs), ops.relu, lambda x: ops.max_pool(x, 2, stride=2)
    )


dg.set_random_seed(1)
model = nn.Sequential(
    block(1, 16), block(16, 32), lambda x: ops.dropout(x, 0.25), nn.Dense(32 * 7 * 7, 10)
)
x = dg.Tensor("x").Variable()  # the shape comes with the first call
labels = dg.Tensor("labels", dtype="int64").Variable()
scores = model(x)
loss = ops.softmax_cross_entropy(scores, labels)

adam = dg.updaters.Adam(base_lr=0.003)
weights = list(model.parameters().values())
for pair in zip(weights, dg.grad(loss, weights), strict=True):
    adam.append(pair)
step = dg.function([x, labels], loss, updater=adam)
with dg.phase_scope("TEST"):  # no dropout, and the stored statistics
    accuracy = dg.function([x, labels], ops.accuracy(scores, labels))

batcher, test_set = dg.train.Batcher(*load("train"), batch_size=50, shuffle=True), load("t10k")
for epoch in range(1, epochs + 1):
    losses = [step(*batcher.next()) for _ in range(batcher.batches)]  # NumPy in, NumPy out
    print(f"epoch {epoch:>2}   loss {np.mean(losses):.4f}")
    adam.base_lr *= 0.8  # needs no recompiling
print(f"Final test accuracy: {accuracy(*test_set):.1%}")

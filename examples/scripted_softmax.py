"""Softmax regression on the Fashion-MNIST sample, scripted with tensors instead of a prototxt."""

from pathlib import Path

import numpy as np
from fashion_mnist.idx import read_split
from numpy.typing import NDArray

import dragonlite as dg

SAMPLE = Path(__file__).resolve().parent / "fashion_mnist" / "sample"
EPOCHS, BATCH = 10, 100


def load(split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Rows of 784 pixels between -0.5 and 0.5, and their classes."""
    images, classes = read_split(SAMPLE, split)
    return images.reshape(-1, 784).astype(np.float32) / 255 - 0.5, classes.astype(np.int64)


dg.set_random_seed(1)
x = dg.Tensor("x").Variable()  # the shape comes with the first call
labels = dg.Tensor("labels", dtype="int64").Variable()
w = dg.Tensor("w", shape=(784, 10)).Normal(0, 0.01)
b = dg.Tensor("b", shape=(10,)).Constant(0)
scores = x @ w + b
loss = dg.ops.softmax_cross_entropy(scores, labels)
dw, db = dg.grad(loss, [w, b])  # named w_grad and b_grad

sgd = dg.updaters.SGD(base_lr=0.01, momentum=0.9)
sgd.append((w, dw))
sgd.append((b, db), decay_mult=0)
step = dg.function([x, labels], loss, updater=sgd)
predict = dg.function([x], scores)

images, targets = load("train")
for epoch in range(1, EPOCHS + 1):
    batches = [slice(start, start + BATCH) for start in range(0, len(images), BATCH)]
    losses = [step(images[batch], targets[batch]) for batch in batches]  # NumPy in, NumPy out
    print(f"epoch {epoch:>2}   loss {np.mean(losses):.4f}")

images, targets = load("t10k")
print(f"Largest weight: {np.abs(dg.Tensor.Ref('w').get_value()).max():.3f}")
print(f"Final test accuracy: {np.mean(predict(images).argmax(axis=1) == targets):.1%}")

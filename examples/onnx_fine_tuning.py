"""Fine-tune an ONNX model for five new classes, and export it again. Needs the onnx extra."""

import argparse

from fashion_sample import load

import dragonlite as dg
from dragonlite import nn, ops, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5, help="on the first five classes")
epochs = parser.parse_args().epochs
(images, labels), (test_images, test_labels) = load("train"), load("t10k")
old, new, tested = labels < 5, labels >= 5, test_labels >= 5
dg.set_random_seed(1)


def fit(model: nn.Model, adam: dg.updaters.Updater, batcher: train.Batcher, epochs: int) -> None:
    for _ in range(epochs):
        loss, accuracy = train.run_data(model, adam, batcher, trainable=True, grad_clip=None)
    print(f"loss {loss:.3f}   accuracy {accuracy:.1%}")


# This stands in for a file from PyTorch, TensorFlow or a model hub.
first = nn.Sequential(
    *(nn.Conv2d(1, 16, 5, name="conv1"), ops.relu, nn.MaxPool(2)),
    *(nn.Conv2d(16, 32, 5, name="conv2"), ops.relu, nn.MaxPool(2)),
    nn.Dense(512, 5, name="scores"),
)
fit(first, dg.updaters.Adam(), train.Batcher(images[old], labels[old], 50, shuffle=True), epochs)
dg.onnx.export(first, "published.onnx", examples=images[:1])

model = dg.onnx.load("published.onnx")
print("Its parameters:", *model.parameters())
train.set_lr_mult(model, "conv", 0.1)  # the features are good already
batcher = train.Batcher(images[new][:300], labels[new][:300] - 5, 20, shuffle=True)
fit(model, dg.updaters.Adam(0.005), batcher, 10)
dg.onnx.export(model, "tuned.onnx")

tests = train.Batcher(test_images[tested], test_labels[tested] - 5, 100)
_, accuracy = train.run_data(dg.onnx.load("tuned.onnx"), None, tests)
print(f"Wrote tuned.onnx. Final test accuracy: {accuracy:.1%}")

"""Train a prototxt net on five classes, then fine-tune its last layer on five others."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from fashion_sample import load, new_solver

from dragonlite import train

FEW = 200

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5, help="on the first five classes")
epochs = parser.parse_args().epochs
(images, labels), (test_images, test_labels) = load("train"), load("t10k")
old, new, tested = labels < 5, labels >= 5, test_labels >= 5

# This stands in for a published model.
first = new_solver()
batcher = train.Batcher(images[old], labels[old], 50, shuffle=True)
for _ in range(epochs):
    loss, accuracy = train.run_data(first.net, first, batcher, trainable=True, grad_clip=None)
    print(f"first five classes   loss {loss:.3f}   accuracy {accuracy:.1%}")

solver = new_solver()
net = solver.net
with tempfile.TemporaryDirectory() as folder:
    first.net.save(Path(folder) / "first.caffemodel")
    net.copy_from(Path(folder) / "first.caffemodel")
train.set_lr_mult(net, "conv|scale", 0, verbose=True)
train.freeze_bn(net)  # or the statistics would drift under the frozen weights
train.init_weights(net, "xavier")  # redraws only what still trains
print(f"{train.model_size(net):,} of {train.total_param_num(net):,} numbers will train")

batcher = train.Batcher(images[new][:FEW], labels[new][:FEW], 20, shuffle=True)
for _ in range(10):
    loss, accuracy = train.run_data(net, solver, batcher, trainable=True, grad_clip=None)
print(f"{FEW} images of the other five   loss {loss:.3f}   accuracy {accuracy:.1%}")

before, after = first.net.state(), net.state()
frozen = [name for name in after if not name.startswith("scores/")]
moved = max(np.abs(after[name].get_value() - before[name].get_value()).max() for name in frozen)
print(f"The frozen layers moved by {moved:g}")
_, accuracy = train.run_data(
    net, None, train.Batcher(test_images[tested], test_labels[tested], 100)
)
print(f"Final test accuracy: {accuracy:.1%}")

"""Draw which pixels a prototxt net's answers depend on. Needs the plot extra."""

import argparse

import numpy as np
from fashion_sample import CLASSES, HERE, load, new_solver
from matplotlib.figure import Figure

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--out", default="saliency.png")
arguments = parser.parse_args()

solver, batcher = new_solver(), train.Batcher(*load("train"), 50, shuffle=True)
for _ in range(arguments.epochs):
    train.run_data(solver.net, solver, batcher, trainable=True, grad_clip=None)
net = caffe.Net(HERE / "nets" / "convnet.prototxt", caffe.TEST)
net.share_with(solver.net)

# The blobs' tensors are the net's own graph, so anything can be differentiated through it.
data, scores = net.blobs["data"].tensor, net.blobs["scores"].tensor
explain = dg.function([data], [scores, dg.grad(scores.max(axis=1), data)])

images, labels = load("t10k")
answers, _ = explain(images)
print(f"Final test accuracy: {np.mean(answers.argmax(1) == labels):.1%}")

# One gradient is speckled, so each map is a mean over noisy copies of the image.
noise = np.random.default_rng(1).normal(0, 0.15, (100, 1, 28, 28))
figure = Figure(figsize=(13, 3.2), layout="constrained")
figure.suptitle("The first test image of each class, the net's answer, and |d score / d pixel|")
for label, (above, below) in enumerate(figure.subplots(2, len(CLASSES)).T):
    index = np.argmax(labels == label)
    above.imshow(images[index, 0], cmap="gray")
    above.set_title(CLASSES[answers[index].argmax()], fontsize=10)
    _, slopes = explain(images[index] + noise)
    below.imshow(np.abs(slopes).mean(axis=(0, 1)), cmap="inferno")
    above.axis("off")
    below.axis("off")
figure.savefig(arguments.out)
print(f"Wrote {arguments.out}")

"""What is measured: the nets, and the weights, batches and updates that every contender uses."""

from __future__ import annotations

import atexit
import functools
import math
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nets
import numpy as np
from layers import Layers
from numpy.typing import NDArray

from dragonlite.caffe.formats.prototxt import read_prototxt
from dragonlite.proto import Message, caffe_pb2

Array = NDArray[np.float32]
#: Arrays by blob name.
Blobs = dict[str, Array]
#: Takes a batch and gives the net's outputs. In training, it also updates the weights.
Step = Callable[[Blobs], Blobs]

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.001, 0.9, 0.0005
# Labels come from only some of the classes, which a net learns within a few steps.
LABELS_USED = 5
#: How many batches each contender calibrates int8 on.
CALIBRATION_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    """A net whose input `data` has this shape. One that trains has a `label` and a `loss`."""

    net: Callable[[Layers, str], str]
    shape: tuple[int, ...]
    trains: bool
    #: "float32", "bfloat16" or "int8".
    precision: str = "float32"

    @functools.cached_property
    def _layers(self) -> Layers:
        n = Layers()
        scores = self.net(n, n.input("data", self.shape))
        if self.trains:
            axis = 2 if "cont" in n.inputs else 1
            bottoms = [scores, n.input("label", self.shape[:axis])]
            n.add("SoftmaxWithLoss", "loss", bottoms, "loss", f"softmax_param {{ axis: {axis} }}")
        return n

    @property
    def prototxt(self) -> Path:
        return self.write("net.prototxt", str(self._layers))

    @property
    def solver(self) -> Path:
        return self.write(
            "solver.prototxt",
            f'train_net: "{self.prototxt.as_posix()}" lr_policy: "fixed" solver_mode: CPU\n'
            f"base_lr: {LEARNING_RATE} momentum: {MOMENTUM} weight_decay: {WEIGHT_DECAY}\n",
        )

    @property
    def folder(self) -> Path:
        """For this workload's files, until the process ends."""
        return _folder(self)

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text, encoding="utf-8")
        return self.folder / name

    def layers(self) -> list[Message]:
        return list(read_prototxt(self.prototxt, caffe_pb2.NetParameter)[0].layer)

    def batches(self, count: int = 4) -> list[Blobs]:
        random, shapes = np.random.default_rng(0), self._layers.inputs

        def draw(name: str) -> Array:
            if name == "label":
                return random.integers(LABELS_USED, size=shapes[name]).astype(np.float32)
            if name == "cont":  # each batch is whole sequences
                return np.sign(np.indices(shapes[name], np.float32)[0])
            return random.standard_normal(shapes[name], np.float32)

        return [{name: draw(name) for name in shapes} for _ in range(count)]


@dataclass(frozen=True)
class Gpt:
    """A scripted language model, which trains. Its `data` and `label` are (batch, length)."""

    batch: int = 8
    length: int = 128
    width: int = 256
    heads: int = 4
    blocks: int = 4
    vocabulary: int = 2048
    precision: str = "float32"
    trains: bool = True

    def weights(self) -> Blobs:
        """Matrices are (outputs, inputs)."""
        n = self.width
        block = {"norm1": (n,), "qkv": (3 * n, n), "out": (n, n)}
        block |= {"norm2": (n,), "up": (4 * n, n), "down": (n, 4 * n)}
        layers = {f"{i}.{name}": shape for i in range(self.blocks) for name, shape in block.items()}
        layers |= {"norm": (n,), "head": (self.vocabulary, n)}
        shapes = {"tokens": (self.vocabulary, n), "places": (self.length, n)}
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        gains = {f"{name}.weight" for name, shape in layers.items() if len(shape) == 1}
        return {name: initial_weights(name, 0, x) + (name in gains) for name, x in shapes.items()}

    @property
    def flops(self) -> int:
        """Of a step, counted as three forward passes. Attention sees half the keys, on average."""
        each = self.blocks * (12 * self.width + self.length) + self.vocabulary
        return 3 * 2 * self.batch * self.length * self.width * each

    def batches(self, count: int = 4) -> list[Blobs]:
        random, limits = np.random.default_rng(0), {"data": self.vocabulary, "label": LABELS_USED}
        shape = self.batch, self.length
        return [
            {x: random.integers(n, size=shape) for x, n in limits.items()} for _ in range(count)
        ]


@functools.cache
def _folder(workload: Workload) -> Path:
    folder = tempfile.mkdtemp(prefix="dragonlite-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def initial_weights(layer: str, index: int, shape: tuple[int, ...]) -> Array:
    """One of a layer's blobs, in Caffe's layout, scaled to keep activations near 1."""
    random = np.random.default_rng([zlib.crc32(layer.encode()), index])
    if layer.startswith("bn") and index == 2:  # the count that divides the statistics
        return np.ones(shape, np.float32)
    if layer.startswith("bn") and index == (0 if layer.endswith("/scale") else 1):
        return random.uniform(0.8, 1.2, shape).astype(np.float32)
    deviation = math.sqrt(1.5 / math.prod(shape[1:])) if len(shape) > 1 else 0.05
    return random.standard_normal(shape, np.float32) * np.float32(deviation)


HEADLINE = {
    "lenet-train": Workload(nets.lenet, (64, 1, 28, 28), trains=True),
    "cifar-train": Workload(nets.cifar_quick, (100, 3, 32, 32), trains=True),
    "resnet18-train": Workload(nets.resnet18, (8, 3, 224, 224), trains=True),
    "mobilenet-train": Workload(nets.mobilenet, (8, 3, 224, 224), trains=True),
    "lstm-train": Workload(nets.lstm, (35, 20, 256), trains=True),
    "squeezenet-infer": Workload(nets.squeezenet, (1, 3, 227, 227), trains=False),
    "mobilenet-infer": Workload(nets.mobilenet, (1, 3, 224, 224), trains=False),
    "resnet50-infer": Workload(nets.resnet50, (1, 3, 224, 224), trains=False),
}

#: A net, the shape of one item, and the batch for training. Inference takes one item.
_OTHERS = [
    (nets.inception, (3, 160, 160), 8),
    (nets.densenet, (3, 128, 128), 8),
    (nets.inverted, (3, 160, 160), 8),
    (nets.grouped, (3, 160, 160), 8),
    (nets.dilated, (3, 160, 160), 4),
    (nets.alexnet, (3, 227, 227), 8),
    (nets.hourglass, (3, 128, 128), 8),
    (nets.odd, (3, 101, 87), 19),
    (nets.dense, (784,), 128),
]
GENERAL = {
    f"{net.__name__}-{mode}": Workload(net, (batch if trains else 1, *item), trains)
    for mode, trains in (("train", True), ("infer", False))
    for net, item, batch in _OTHERS
}

WORKLOADS = {
    **HEADLINE,
    "gpt-train": Gpt(),
    "resnet50-train": Workload(nets.resnet50, (32, 3, 224, 224), trains=True),
    **GENERAL,
    "pnet-infer": Workload(nets.pnet, (1, 3, 180, 240), trains=False),
    "rnet-infer": Workload(nets.rnet, (32, 3, 24, 24), trains=False),
}

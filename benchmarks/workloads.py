"""What is measured: the nets, and the weights, batches and updates that every contender uses."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.prototxt import read_prototxt
from dragonlite.proto import Message, caffe_pb2

Array = NDArray[np.float32]
#: Arrays by blob name.
Blobs = dict[str, Array]
#: Takes a batch and gives the net's outputs. In training, it also updates the weights.
Step = Callable[[Blobs], Blobs]

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.001, 0.9, 0.0005
# Labels come from only some of the classes, which a net learns within a few steps.
LABELS_USED = 5


@dataclass(frozen=True)
class Workload:
    """A net in nets/, with Input layers `data` and, if it trains, `label`."""

    net: str
    trains: bool

    @property
    def prototxt(self) -> Path:
        return Path(__file__).resolve().parent / "nets" / f"{self.net}.prototxt"

    def layers(self) -> list[Message]:
        return list(read_prototxt(self.prototxt, caffe_pb2.NetParameter)[0].layer)

    def batches(self, count: int = 4) -> list[Blobs]:
        random = np.random.default_rng(0)
        inputs = [layer for layer in self.layers() if layer.type == "Input"]
        shapes = {layer.top[0]: tuple(layer.input_param.shape[0].dim) for layer in inputs}

        def draw(name: str) -> Array:
            if name == "label":
                return random.integers(LABELS_USED, size=shapes[name]).astype(np.float32)
            return random.standard_normal(shapes[name], np.float32)

        return [{name: draw(name) for name in shapes} for _ in range(count)]


def initial_weights(layer: str, shape: tuple[int, ...]) -> Array:
    """A layer's weight or bias, in Caffe's layout, scaled to keep activations near 1."""
    random = np.random.default_rng([zlib.crc32(layer.encode()), *shape])
    deviation = math.sqrt(1.5 / math.prod(shape[1:])) if len(shape) > 1 else 0.05
    return random.normal(0, deviation, shape).astype(np.float32)


WORKLOADS = {
    "lenet-train": Workload("lenet", trains=True),
    "cifar-train": Workload("cifar_quick", trains=True),
    "pnet-infer": Workload("pnet", trains=False),
}

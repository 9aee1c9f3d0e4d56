"""The Fashion-MNIST sample as arrays, and the small prototxt net that two examples train on it."""

import contextlib
from pathlib import Path

import numpy as np
from fashion_mnist.idx import read_split
from numpy.typing import NDArray

import dragonlite.caffe as caffe

HERE = Path(__file__).resolve().parent
CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat"]
CLASSES += ["sandal", "shirt", "sneaker", "bag", "ankle boot"]


def load(split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The NCHW images of "train" or "t10k", from 0 to 1, and their classes."""
    images, classes = read_split(HERE / "fashion_mnist" / "sample", split)
    return images.astype(np.float32) / 255, classes.astype(np.int64)


def new_solver() -> caffe.Solver:
    with contextlib.chdir(HERE / "nets"):  # paths in a prototxt start from the working directory
        return caffe.get_solver("solver.prototxt")

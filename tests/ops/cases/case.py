"""A row of the operator table."""

from typing import NamedTuple

import numpy as np
import pytest

#: In a shape: the batch size, the height and the width, which are symbols in compiled graphs.
N, H, W = "N", "H", "W"


class Input(NamedTuple):
    shape: tuple
    low: float = -2
    high: float = 2
    dtype: str | None = None
    #: Whether it is differentiated for, if it is a float.
    varies: bool = True
    #: (uniform draws, sizes) -> the values, for inputs with a structure.
    shaped: object = None

    def dims(self, sizes):
        return tuple(sizes.get(dim, dim) for dim in self.shape)

    def draw(self, rng, sizes, floats):
        values = np.asarray(rng.uniform(self.low, self.high, self.dims(sizes)))
        values = self.shaped(values, sizes) if self.shaped else values
        return values.astype(self.dtype or floats)


class Case(NamedTuple):
    build: object
    #: The same in NumPy or PyTorch. It shares no code with the package.
    formula: object
    inputs: tuple
    #: How many times it is differentiated.
    order: int
    #: For a random result: what to compare of it and its inputs, and how closely.
    summary: object = None
    tolerance: float = 1e-12


def case(build, formula, *inputs, order=2, **options):
    """A `formula` of None means that `build` takes NumPy arrays too."""
    return Case(build, formula or build, inputs, order, **options)


def in_torch(formula):
    """`formula(torch.nn.functional, *tensors)`, as a function of arrays."""

    def call(*arrays):
        torch = pytest.importorskip("torch")
        return formula(torch.nn.functional, *map(torch.from_numpy, arrays)).numpy()

    return call


def real(*shape):
    return Input(shape)


def whole(shape, low, high, dtype="int64"):
    """From `low` to `high`, which is left out."""
    return Input(shape, low, high, dtype, False, lambda values, sizes: np.floor(values))


X, POSITIVE, CUBE, IMAGES = real(N, 19), Input((N, 19), 0.5, 3), real(N, 5, W), real(N, 6, H, W)
INTS, BYTES = whole((N, 19), -9, 9, "int32"), whole((N, 19), 0, 256, "uint8")

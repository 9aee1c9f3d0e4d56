"""Rounding to 256 evenly spaced levels, on which products and convolutions can run in int8."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOAT32, UINT8, DType
from dragonlite.core.memory import Array
from dragonlite.core.quantization import LAST_LEVEL, WEIGHT_ZERO, weight_levels
from dragonlite.graph.op import INTEGER_PRECISION, Composite, Gradients, Op, Spec
from dragonlite.graph.primitives.arithmetic import Abs
from dragonlite.graph.primitives.elementwise import Elementwise, Where
from dragonlite.graph.primitives.reduce import Max
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class OnGrid(Op):
    """An operator for which level q, from 0 to 255, stands for (q - zero) * scale."""

    scale: float
    zero: int

    def _require_valid(self, operand: DType, wanted: DType) -> None:
        if not (0 < self.scale < math.inf and 0 <= self.zero <= LAST_LEVEL and operand == wanted):
            raise self.invalid(f"it has scale {self.scale} and zero {self.zero}, for {operand}")


class Quantize(OnGrid, Elementwise, saved_as="quantize"):
    """The nearest uint8 level, with ties to even. It saturates, and NaN becomes level 0."""

    def result_dtype(self, dtype: DType) -> DType:
        self._require_valid(dtype, FLOAT32)
        return UINT8

    def reference(self, x: Array) -> Array:
        steps = x * np.float32(1 / self.scale)
        inside = np.fmin(np.fmax(steps, -self.zero), LAST_LEVEL - self.zero)
        return np.asarray(np.rint(inside) + self.zero, UINT8)


class Dequantize(OnGrid, Elementwise, saved_as="dequantize"):
    def result_dtype(self, dtype: DType) -> DType:
        self._require_valid(dtype, UINT8)
        return FLOAT32

    def reference(self, q: Array) -> Array:
        return np.asarray((q.astype(FLOAT32) - self.zero) * np.float32(self.scale))


class FakeQuantize(OnGrid, Composite, saved_as="fake_quantize"):
    """The value of the nearest level. The gradient passes through wherever it does not saturate."""

    def infer(self, x: Tensor) -> Spec:
        self._require_valid(x.dtype, FLOAT32)
        return Spec(x.shape, FLOAT32)

    def reference(self, x: Array) -> Array:
        grid = self.scale, self.zero
        return Dequantize(*grid).reference(Quantize(*grid).reference(x))

    def expand(self, x: Tensor) -> Tensor:
        return Dequantize(self.scale, self.zero)(Quantize(self.scale, self.zero)(x))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [Where()(Abs()(y - x) <= self.scale, dy, 0)]


@dataclass(frozen=True)
class FakeQuantizeWeights(Composite, saved_as="fake_quantize_weights"):
    """Weights rounded to 127 levels on either side of 0, with a scale for each index on `axis`.

    The scales follow from the weights, so new weights need no calibration.
    """

    axis: int

    @property
    def precisions(self) -> set[str]:
        return {INTEGER_PRECISION}

    def infer(self, w: Tensor) -> Spec:
        self.require_exact_dtype(FLOAT32, w)
        self.require_axis(self.axis, w)
        if w.ndim < 2:
            raise self.invalid("it needs two axes")
        return Spec(w.shape, FLOAT32)

    def reference(self, w: Array) -> Array:
        levels, scales = weight_levels(w, self.axis)
        return np.asarray(Dequantize(1, WEIGHT_ZERO).reference(levels) * scales)

    def expand(self, w: Tensor) -> Tensor:
        others = tuple(axis for axis in range(w.ndim) if axis != self.axis)
        scales = Max(others)(Abs()(w)) / (LAST_LEVEL - WEIGHT_ZERO)
        levels = Quantize(1, WEIGHT_ZERO)(w / Where()(scales > 0, scales, 1))
        return Dequantize(1, WEIGHT_ZERO)(levels) * scales

    def grad(self, dy: Tensor, y: Tensor, w: Tensor) -> Gradients:
        return [dy]

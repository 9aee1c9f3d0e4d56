"""The matrices of Winograd's minimal filtering, and code that applies one to a square of vectors.

A tile of outputs is A'[(G g G') * (B' d B)]A, for a filter g and a patch of inputs d.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.values import Index, Value, fma

#: For each size of filter, the sides that a tile of outputs may have. Larger ones lose digits.
TILES = {3: (2, 4, 5), 5: (2, 4)}
# Where the polynomials are evaluated, besides infinity. Pairs of opposite sign share their sums.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)


class Transforms(NamedTuple):
    output: Array  # A'
    filter: Array  # G
    input: Array  # B'


@functools.cache
def transforms(kernel: int, outputs: int) -> Transforms:
    side = outputs + kernel - 1
    points = _POINTS[: side - 1]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving these factors from B' to G leaves B' with small, exact entries.
    scales = np.array([*(np.prod([p - q for q in points if q != p]) for p in points), 1])[:, None]
    interpolation = (np.linalg.inv(evaluation(side)).T * scales).round(9)
    return Transforms(evaluation(outputs).T, evaluation(kernel) / scales, interpolation)


def _weighted_sum(terms: list[tuple[float, Value]]) -> Value:
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = (
            total + value
            if weight == 1
            else total - value
            if weight == -1
            else fma(value, weight, total)
        )
    return total


def _times(matrix: Array, column: Sequence[Value]) -> list[Value]:
    """`matrix @ column`, as traced code.

    Even and odd terms are summed apart and up to sign, so that the tracer finds the repeats.
    """
    results = []
    for row in matrix.tolist():
        halves = []
        for parity in (0, 1):
            terms = [(w, v) for w, v in zip(row[parity::2], column[parity::2], strict=True) if w]
            if terms:
                sign = 1 if terms[-1][0] > 0 else -1
                halves.append((float(sign), _weighted_sum([(w * sign, v) for w, v in terms])))
        results.append(_weighted_sum(halves))
    return results


def transform(
    k: Kernel,
    matrix: Array,
    load: Callable[[Index, int], Value],
    store: Callable[[int, Index, Value], None],
    middle: Pointer,
    registers: int,
) -> None:
    """store(i, j, (M X M')[i, j]), where X[i, j] is load(i, j).

    A large half-way result passes through `middle`, which keeps both stages small loops.
    """
    side, terms = matrix.shape
    lanes = k.processor.lanes
    if side * terms <= registers - 8:
        rows = [_times(matrix, [load(i, j) for j in range(terms)]) for i in range(terms)]
        for j in range(side):
            for i, value in enumerate(_times(matrix, [row[j] for row in rows])):
                store(i, j, value)
        return
    for line in k.loop(terms):
        for j, value in enumerate(_times(matrix, [load(line, j) for j in range(terms)])):
            (middle + line * (side * lanes))[k.across(j * lanes)] = value
    for place in k.loop(side):
        column = [(middle + place * lanes)[k.across(row * side * lanes)] for row in range(terms)]
        for row, value in enumerate(_times(matrix, column)):
            store(row, place, value)

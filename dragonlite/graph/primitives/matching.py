"""Greedy bipartite matching."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, example
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class GreedyPicks(Op, saved_as="greedy_picks"):
    """Gives each row one of its candidates, or -1. No two rows of a group get the same one.

    Its inputs are scores of shape (rows, count), falling along each row; the candidates that they
    are for; and each row's group, from 0 to `groups` - 1. The pair with the highest positive score
    goes first, and of equals that with the lowest candidate, and then the lowest row.
    """

    groups: Dim

    def infer(self, scores: Tensor, candidates: Tensor, groups: Tensor) -> Spec:
        self.require_exact_dtype(FLOAT32, scores)
        self.require_exact_dtype(INT64, candidates, groups)
        self.require_rank(2, scores.shape)
        self.require_shape(scores.shape, candidates.shape)
        self.require_shape(scores.shape[:1], groups.shape)
        return Spec(groups.shape, INT64)

    def reference(self, scores: Array, candidates: Array, groups: Array) -> Array:
        picks, groups = np.full(len(groups), -1, np.int64), groups.clip(0, example(self.groups) - 1)
        rows, columns = np.nonzero(scores > 0)
        wanted, taken = candidates[rows, columns], set()
        for pair in np.lexsort((rows, wanted, -scores[rows, columns])):
            if picks[row := rows[pair]] < 0 and (groups[row], wanted[pair]) not in taken:
                picks[row] = wanted[pair]
                taken.add((groups[row], wanted[pair]))
        return picks

"""Average precision, from the rows that DetectionEvaluate gives over a whole test."""

from __future__ import annotations

import numpy as np

from dragonlite.core.memory import Array


def average_precision(marks: Array, objects: int, version: str) -> float:
    """One class's average precision, from rows of (score, true positive, false positive)."""
    if not objects or not len(marks):
        return 0.0
    hits, misses = marks[np.argsort(-marks[:, 0], kind="stable"), 1:].cumsum(0).T
    precision = hits / (hits + misses)
    if version != "Integral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    if not version.endswith("point"):
        return float(precision @ np.diff(hits, prepend=0) / objects)
    # Recalls are compared as whole numbers, since 0.7 in float32 is below 7 / 10.
    steps = int(version.removesuffix("point")) - 1
    first = np.searchsorted(hits * steps, np.arange(steps + 1) * objects)
    return float(np.append(precision, 0)[first].mean())


def precisions(rows: Array, version: str) -> tuple[float, dict[int, float]]:
    """The mean over all classes, and the average precision of each one that was ever detected."""
    counts, marks = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
    classes = np.unique(counts[:, 1]).astype(int).tolist()
    found = {
        label: average_precision(own[:, 2:], int(counts[counts[:, 1] == label, 2].sum()), version)
        for label in classes
        if len(own := marks[marks[:, 1] == label])
    }
    return sum(found.values()) / max(len(classes), 1), found

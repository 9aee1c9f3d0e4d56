"""The tables of cases. A formula takes the inputs, and then the layer's parameters."""

import numpy as np

from tests.support.layer_cases import Case
from tests.support.nets import layer

CASES, FORMULAS = {}, {}
#: Where the fork's backward pass is not the true gradient: the first bottom's diff. Each takes the
#: top's diff before the formula's arguments.
DIFFS = {}
#: The cases that finite differences cannot check.
UNTRUE = set()

SHAPE = (2, 4, 2, 3)
LABELS = np.array([0, 1, 2, 3, 3, 0, 1, 1, 0, 0, 2, 3]).reshape(2, 1, 2, 3)


def case(name, settings, formula, diff=None, tops="y", **given):
    """`name` is the layer's type, "of", its fork, and any more words. `diff` False means none."""
    kind, _, fork, *_ = name.split()
    given = {"x": SHAPE} | given if given.get("x", ()) is not None else {}
    CASES[name] = Case(layer(kind, " ".join(given), tops, f'fork: "{fork}" {settings}'), **given)
    if formula:
        FORMULAS[name] = formula
    if diff:
        DIFFS[name] = diff
    if diff is not None:
        UNTRUE.add(name)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def cross_entropy(x, target):
    return np.logaddexp(0, x) - target * x


def softmax_losses(x, labels):
    return -np.log(np.take_along_axis(softmax(x, 1), labels.astype(int), 1))

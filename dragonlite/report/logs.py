"""The numbers in a training log: Caffe's lines, or a CSV file with a column for each."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from dragonlite.base.files import decode_text, read_bytes
from dragonlite.errors import FormatError


class Measure(NamedTuple):
    name: str
    #: "train", "test", or "test #1" and so on for further test nets.
    split: str = "train"


class Run(NamedTuple):
    #: What the steps count, such as "iteration".
    unit: str
    #: Values by step. A resumed run repeats steps, and then the later value holds.
    curves: dict[Measure, dict[float, float]]


_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"(?:^|\] )Iteration (\d{1,18})\b")
_SOLVERS_OWN = re.compile(rf", (loss|lr) = {_NUMBER}")
_TESTING = re.compile(r"Testing net \(#(\d+)\)")
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.+?) = {_NUMBER}")
_STEP_COLUMNS = ("iteration", "iter", "iters", "numiters", "step", "batch", "epoch")
_SPLIT_WORD = re.compile(r"(?:^|[_/ -])(train|test|validation|valid|val)(?:$|[_/ -])", re.I)


def read_run(path: str) -> Run:
    text = decode_text(read_bytes(path, "log"))
    for reader in (_from_log, _from_csv):
        if (run := reader(text)).curves:
            return run
    raise FormatError(
        f"{path!r} has no training figures",
        fix="save a log with `dragonlite train ... 2>&1 | tee train.log` and a solver that sets "
        "display, or give a CSV file whose first row names its columns",
    )


def _from_log(text: str) -> Run:
    curves: dict[Measure, dict[float, float]] = defaultdict(dict)
    step, test, previous = 0, "test", None
    for line in text.splitlines():
        if iteration := _ITERATION.search(line):
            step, previous = int(iteration[1]), None
            if own := _SOLVERS_OWN.search(line):
                curves[Measure(own[1])][step] = float(own[2])
            if net := _TESTING.search(line):
                test = "test" if net[1] == "0" else f"test #{net[1]}"
        elif output := _OUTPUT.search(line):
            measure = Measure(output[2], "train" if output[1] == "Train" else test)
            # A blob's first element stands for it, and the solver's smoothed loss for the net's.
            if measure not in (previous, Measure("loss")):
                curves[measure][step] = float(output[3])
            previous = measure
    return Run("iteration", dict(curves))


def _measure_of(column: str) -> Measure:
    """Columns such as train_loss and val_loss are one measure on two splits."""
    word = _SPLIT_WORD.search(column)
    name = _SPLIT_WORD.sub("_", column, count=1).strip("_")
    if not word or not name:
        return Measure(column)
    return Measure(name, "train" if word[1].lower() == "train" else word[1].lower())


def _from_csv(text: str) -> Run:
    try:
        header, *rows = [row for row in csv.reader(io.StringIO(text)) if row] or [[]]
    except csv.Error:
        return Run("row", {})
    header = [name.strip() for name in header]
    lowered = [name.lower() for name in header]
    counters = [lowered.index(name) for name in _STEP_COLUMNS if name in lowered]
    columns: list[dict[int, float]] = [{} for _ in header]
    for number, row in enumerate(rows):
        for column, cell in zip(columns, row, strict=False):
            with suppress(ValueError):
                column[number] = float(cell)
    # A batch's number may start again at each epoch, and then it is no axis.
    axis = next((i for i in counters if len(set(columns[i].values())) == len(rows)), None)
    curves = {
        _measure_of(name): {n if axis is None else columns[axis][n]: y for n, y in column.items()}
        for index, (name, column) in enumerate(zip(header, columns, strict=True))
        if column and index not in counters
    }
    return Run("row" if axis is None else header[axis], curves)

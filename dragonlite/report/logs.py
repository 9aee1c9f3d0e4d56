"""The numbers in a training log: Caffe's lines, or a CSV file with a column for each."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from dragonlite.base.files import decode_text, read_bytes
from dragonlite.errors import FormatError
from dragonlite.report.spreadsheet import Sheet, read_sheet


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
#: The names of the columns that can be the axis, in order of preference.
_COUNTERS = (
    "iteration",
    "iterations",
    "iter",
    "iters",
    "numiters",
    "globalstep",
    "step",
    "steps",
    "batch",
    "epoch",
    "epochs",
)
_SPLITS = ("train", "test", "validation", "valid", "val")
_SPLIT_WORD = re.compile(rf"(?:^|[_/ -])({'|'.join(_SPLITS)})(?:$|[_/ -])", re.I)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def read_run(path: str) -> Run:
    text = _COLOUR_CODE.sub("", decode_text(read_bytes(path, "log"))).replace("\ufeff", "")
    if (run := _from_log(text)).curves or (run := _from_csv(text, path)).curves:
        return run
    raise FormatError(
        f"{path!r} has no training figures",
        fix="save a log with `dragonlite train ... 2>&1 | tee train.log` and a solver that sets "
        "display, or give a CSV file with a row that names its columns",
    )


def _from_log(text: str) -> Run:
    curves: dict[Measure, dict[float, float]] = defaultdict(dict)
    step, test, previous = 0, "test", None
    for line in text.replace("\xa0", " ").splitlines():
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


def _measure_of(column: str, split: str) -> Measure:
    """The measure that a CSV column holds: train_loss and val_loss are "loss" on two splits."""
    word = _SPLIT_WORD.search(column)
    name = _SPLIT_WORD.sub("_", column, count=1).strip("_")
    return Measure(name, word[1].lower()) if word and name else Measure(column, split)


def _letters(name: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", name).lower()


def _is_counter(name: str) -> bool:
    return _letters(name) in _COUNTERS


def _axis(sheet: Sheet, counters: list[int]) -> int | None:
    """The column that orders the rows, if one does."""
    for index in counters:
        steps = sheet.columns[index]
        distinct = len(set(steps.values()))
        places = {tuple(sheet.columns[i].get(row) for i in counters) for row in steps}
        # A resumed run repeats some steps. But an epoch may have many rows, and a batch's number
        # may start again at each epoch, and then neither is an axis.
        cyclic = _letters(sheet.names[index]).startswith(("batch", "epoch"))
        if steps and distinct == len(places) and (2 * distinct > len(steps) or not cyclic):
            return index
    return None


def _from_csv(text: str, path: str) -> Run:
    sheet = read_sheet(text, path, _is_counter)
    keys = list(map(_letters, sheet.names))
    counters = [i for counter in _COUNTERS for i, key in enumerate(keys) if key == counter]
    axis = _axis(sheet, counters)
    steps = dict(enumerate(range(len(sheet.rows)))) if axis is None else sheet.columns[axis]
    # A cell such as "test" gives the split of its whole row.
    splits = [
        next((x.lower() for x in row.cells if x.lower() in _SPLITS), "train") for row in sheet.rows
    ]
    curves: dict[Measure, dict[float, float]] = defaultdict(dict)
    for index, (name, column) in enumerate(zip(sheet.names, sheet.columns, strict=True)):
        if name and index not in counters:  # pandas writes its rows' numbers with no name
            measures = {split: _measure_of(name, split) for split in set(splits)}
            for row in filter(steps.__contains__, column):
                curves[measures[splits[row]]][steps[row]] = column[row]
    return Run("row" if axis is None else sheet.names[axis], dict(curves))

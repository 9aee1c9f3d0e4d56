"""Training curves, drawn by Matplotlib: a panel for each measure, and a colour for each run."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from dragonlite.base.extras import import_extra
from dragonlite.base.files import atomic_write
from dragonlite.errors import ArgumentError, caution, printable
from dragonlite.report.logs import Run

_FORMATS = ("png", "svg", "pdf")
_COLUMNS, _MOST_PANELS = 3, 12
_RATE = "learning rate"
_SYNONYMS = {"lr": _RATE, "learningrate": _RATE, "learning_rate": _RATE, "acc": "accuracy"}
# A curve that spans more than this ratio would be flat on a linear axis.
_WIDE_RANGE = 50
_MOST_MARKED_POINTS = 40
# Otherwise a name with dollar signs is read as mathematics.
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def _title(name: str) -> str:
    return _SYNONYMS.get(name.lower(), name)


def _rank(title: str) -> int:
    """The sort key of a panel: loss, then accuracies, then the learning rate, then the rest."""
    return 0 if title == "loss" else 1 if re.search("acc|top", title) else 2 + (title != _RATE)


def _look(split: str, splits: list[str]) -> dict[str, Any]:
    """Matplotlib's line style for a split. `splits` lists those other than "train"."""
    if split == "train":
        return {"linewidth": 1.1, "alpha": 0.55 if splits else 1}
    dashes = ("-", "--", ":", "-.")[splits.index(split) % 4]
    return {"linewidth": 2, "linestyle": dashes, "marker": "o", "markersize": 4}


def _fill(axes: Any, title: str, runs: Mapping[str, Run], splits: list[str]) -> None:
    """Draw the panel with this title: its curves from every run."""
    values: list[float] = []
    for number, run in enumerate(runs.values()):
        for (name, split), curve in run.curves.items():
            if _title(name) == title:
                look = _look(split, splits) | {"color": f"C{number}"}
                if len(curve) == 1 or len(curve) > _MOST_MARKED_POINTS:
                    look["marker"] = "o" if len(curve) == 1 else ""
                if title == _RATE:
                    look |= {"alpha": 1, "linewidth": 1.5, "drawstyle": "steps-post"}
                axes.plot(*zip(*sorted(curve.items()), strict=True), **look)
                if bad := [step for step, y in curve.items() if not math.isfinite(y)]:
                    axes.axvline(min(bad), color=look["color"], linestyle=":")
                    place = {"xycoords": ("data", "axes fraction"), "rotation": 90, "ha": "right"}
                    axes.annotate("not finite", (min(bad), 0.5), color=look["color"], **place)
                values += filter(math.isfinite, curve.values())
    if values and _rank(title) != 1 and 0 < _WIDE_RANGE * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(printable(title), loc="left", fontweight="bold")
    axes.set_xlabel(printable(" or ".join(dict.fromkeys(run.unit for run in runs.values()))))
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.grid(color="#e6e9ed")
    axes.spines[["top", "right"]].set_visible(False)


def plot_runs(runs: Mapping[str, Run], path: str) -> None:
    """Plot `runs` to an image file. Their keys are their names in the legend."""
    extension = os.path.splitext(path)[1][1:].lower()
    if extension not in _FORMATS:
        fix = "end the file's name with .png, .svg or .pdf"
        raise ArgumentError(f"a plot cannot have the format {extension!r}", fix=fix)
    matplotlib = import_extra("matplotlib", "plotting", "plot")
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    measures = [measure for run in runs.values() for measure in run.curves]
    titles = sorted(dict.fromkeys(_title(name) for name, _ in measures), key=_rank)
    if left_out := titles[_MOST_PANELS:]:
        caution(f"there is no room to plot {', '.join(left_out)}")
        del titles[_MOST_PANELS:]
    splits = list(dict.fromkeys(split for _, split in measures if split != "train"))
    columns = 2 if len(titles) == 4 else min(len(titles), _COLUMNS)
    rows = -(-len(titles) // columns)
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure((4.4 * max(columns, 1.5), 3.3 * rows + 0.5), layout="constrained")
        for number, title in enumerate(titles, 1):
            _fill(figure.add_subplot(rows, columns, number), title, runs, splits)
        keys = [Line2D([], [], color=f"C{number}", linewidth=6) for number in range(len(runs))]
        shown = ["train", *splits] if splits else []
        keys += [Line2D([], [], color="#444444", **_look(split, splits)) for split in shown]
        names = [printable(name) for name in (*runs, *shown)]
        across = max(int(8 * figure.get_figwidth()) // (max(map(len, names)) + 4), 1)
        # Before 3.10, matplotlib drops a label that starts with an underscore.
        labels = [f" {name}" for name in names]
        legend = figure.legend(
            keys, labels, loc="outside lower center", ncols=across, frameon=False
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
        with atomic_write(path) as file:
            figure.savefig(file, format=extension, dpi=120)

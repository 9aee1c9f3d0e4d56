"""A solver's progress on a terminal: a bar, with each test's results above it."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import rich.progress
from rich.table import Column

from dragonlite.base.progress import SECONDS_BETWEEN_DRAWS
from dragonlite.base.terminal import console, surviving_hangup
from dragonlite.caffe import Net, Solver
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.solving.progress import Output, Progress
from dragonlite.cli import messages
from dragonlite.errors import printable

# The loss and the speed are means over this many steps, so that they are steady enough to read.
_RECENT_STEPS = 50
# A net may have thousands of outputs.
_OUTPUTS_SHOWN = 8


class Bar(Progress):
    """A solver's progress bar, with its loss, accuracy and speed.

    The accuracy is the first test net's, or else the training net's at the last display.
    """

    def __init__(self, solver: Solver):
        self._images_a_step = _batch_size(solver.net) * solver.param.iter_size
        self._several_tests = len(solver.test_nets) > 1
        self._test_accuracy = _accuracy_blob(solver.test_nets[0]) if solver.test_nets else None
        self._train_accuracy = None if self._test_accuracy else _accuracy_blob(solver.net)
        self._accuracy: float | None = None
        self._iteration = solver.iter
        self._losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._durations: deque[float] = deque(maxlen=_RECENT_STEPS)
        #: None when the time since the last step went to compiling, testing or saving.
        self._last_step: float | None = None
        self._last_draw = -math.inf
        whole = Column(no_wrap=True)  # on a narrow terminal, only the bar shrinks
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.MofNCompleteColumn(table_column=whole),
            rich.progress.TextColumn("{task.description}", markup=False, table_column=whole),
            rich.progress.TimeRemainingColumn(
                compact=True, elapsed_when_finished=True, table_column=whole
            ),
            console=console(),
            auto_refresh=False,
        )
        self._task = self._bar.add_task(
            "compiling", total=solver.param.max_iter, completed=solver.iter
        )

    def __enter__(self) -> Self:
        with surviving_hangup():
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw()
        with surviving_hangup():
            self._bar.stop()

    def note(self, message: str) -> None:
        self._last_step = None
        messages.show(printable(message), "dim")

    def stepped(self, iteration: int, loss: float) -> None:
        now = time.perf_counter()
        if self._last_step is not None:
            self._durations.append(now - self._last_step)
        self._iteration, self._last_step = iteration, now
        self._losses.append(loss)
        if now - self._last_draw >= SECONDS_BETWEEN_DRAWS:
            self._draw()

    def displayed(
        self, iteration: int, timing: str, loss: float, outputs: Sequence[Output], rate: float
    ) -> None:
        self._read_accuracy(outputs, self._train_accuracy)

    def testing(self, iteration: int, net: int) -> None:
        self._last_step = None
        self._draw(testing=True)

    def tested(self, iteration: int, net: int, outputs: Sequence[Output]) -> None:
        if net == 0:
            self._read_accuracy(outputs, self._test_accuracy)
        results = [
            f"{printable(output.name)} {output.value:.4g}" for output in outputs[:_OUTPUTS_SHOWN]
        ]
        if len(outputs) > _OUTPUTS_SHOWN:
            results.append(f"and {len(outputs) - _OUTPUTS_SHOWN} more")
        test = f"test net #{net}" if self._several_tests else "test"
        messages.show(f"Iteration {iteration}, {test}: {', '.join(results)}")
        self._draw()

    def _read_accuracy(self, outputs: Sequence[Output], name: str | None) -> None:
        self._accuracy = next((x.value for x in outputs if x.name == name), self._accuracy)

    def _draw(self, testing: bool = False) -> None:
        figures = []
        if self._losses:
            figures.append(f"loss {fmean(self._losses):.4g}")
        if self._accuracy is not None:
            figures.append(f"accuracy {self._accuracy:.1%}")
        if testing:
            figures.append("testing")
        elif self._durations:
            figures.append(f"{self._images_a_step / fmean(self._durations):,.0f} images/s")
        self._bar.update(self._task, completed=self._iteration, description="  ".join(figures))
        with surviving_hangup():
            self._bar.refresh()
        self._last_draw = time.perf_counter()


def _batch_size(net: Net) -> int:
    return next((blob.shape[0] for blob in net.blobs.values() if blob.shape), 1)


def _accuracy_blob(net: Net) -> str | None:
    layers = engine_of(net).layers
    return next((layer.tops[0].name for layer in layers if layer.kind.accuracy), None)

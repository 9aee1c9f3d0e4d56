"""Training figures for TensorBoard."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from dragonlite.base.extras import import_extra
from dragonlite.base.files import StrPath, write_failure
from dragonlite.caffe.solving.progress import Output, Progress
from dragonlite.errors import ArgumentError, FileError, printable

# A net's output may be a whole image.
_MOST_ELEMENTS = 16


class TensorBoard:
    """Adds an event file to `folder`. Every figure is on the disk once it is logged."""

    def __init__(self, folder: StrPath):
        self._package = import_extra("tensorboardX", "writing for TensorBoard", "plot")
        self._folder = os.path.abspath(folder)  # or a name such as s3://x would be an address
        try:
            os.makedirs(self._folder, exist_ok=True)
            # The package's SummaryWriter adds a thread, which hides a full disk.
            self._writer = self._package.event_file_writer.EventsWriter(
                os.path.join(self._folder, "events"), f".{os.urandom(4).hex()}"
            )
        except OSError as error:
            message = f"cannot write in the folder {self._folder!r}: {error.strerror}"
            raise FileError(message, fix="name a folder that is new or writable") from None

    def log(self, step: int, /, **values: float) -> None:
        """Add a point to the curve of each name."""
        if self._writer is None:
            raise FileError("the TensorBoard is closed", fix="log inside its `with` block")
        event = self._package.proto.event_pb2.Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            try:
                event.summary.value.add(tag=printable(name), simple_value=float(value))
            except (TypeError, ValueError):
                raise ArgumentError(f"{name} is {value!r}", fix="log single numbers") from None
        try:
            self._writer.write_event(event)
            self._writer.flush()
        except OSError as error:
            raise write_failure(os.path.join(self._folder, "events"), error) from None

    def follow(self, solver: Any) -> Self:
        """Log all that a Caffe solver displays, and its tests. Of several ranks, the first does."""
        if not solver.ranks.rank:
            solver.progress = _Following(solver.progress, self)
        return self

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _tagged(prefix: str, outputs: Sequence[Output]) -> Mapping[str, float]:
    sizes = Counter(output.name for output in outputs)
    seen: Counter[str] = Counter()
    values = {}
    for name, value, _ in outputs:
        if seen[name] < _MOST_ELEMENTS:
            values[f"{prefix}/{name}" + f"/{seen[name]}" * (sizes[name] > 1)] = value
        seen[name] += 1
    return values


class _Following(Progress):
    """Wraps a solver's `Progress`, and also logs its numbers while the board is open."""

    def __init__(self, shown: Progress, board: TensorBoard):
        self._shown, self._board = shown, board

    def note(self, message: str) -> None:
        self._shown.note(message)

    def stepped(self, iteration: int, loss: float) -> None:
        self._shown.stepped(iteration, loss)

    def displayed(
        self, iteration: int, timing: str, loss: float, outputs: Sequence[Output], rate: float
    ) -> None:
        self._shown.displayed(iteration, timing, loss, outputs, rate)
        self._log(iteration, {"loss": loss, "lr": rate, **_tagged("train", outputs)})

    def testing(self, iteration: int, net: int) -> None:
        self._shown.testing(iteration, net)

    def tested(self, iteration: int, net: int, outputs: Sequence[Output]) -> None:
        self._shown.tested(iteration, net, outputs)
        self._log(iteration, _tagged(f"test_{net}" if net else "test", outputs))

    def _log(self, iteration: int, values: Mapping[str, float]) -> None:
        if self._board._writer is not None:
            self._board.log(iteration, **values)

"""Follows one output of the tests, to keep the best snapshot and to stop early."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.solving.progress import Output
from dragonlite.errors import ArgumentError, did_you_mean
from dragonlite.proto import Message, resume_pb2


class Best:
    """Tracks the best value of one output of the tests.

    `goal` is the output's name, perhaps after "min:" or "max:". Without either, a loss is minimised
    and any other output maximised.
    """

    def __init__(self, goal: str, patience: int | None, test_nets: Sequence[Net]):
        direction, _, name = goal.partition(":")
        if direction not in ("min", "max") or not name:
            direction, name = "", goal
        having = [index for index, net in enumerate(test_nets) if name in net.outputs]
        if not having:
            names = [output for net in test_nets for output in net.outputs]
            fix = f"use one of {', '.join(names)}" if names else "set test_iter and test_interval"
            message = f"no test net has an output named {name!r}"
            raise ArgumentError(message, fix=did_you_mean(name, names) or fix)
        #: The number of the first test net that has the output.
        self.net = having[0]
        is_loss = test_nets[self.net].blob_loss_weights[name] > 0
        self._direction = direction or ("min" if is_loss else "max")
        self._name, self._patience = name, patience
        self._goal = f"{self._direction}:{name}"

    def after(self, record: Message, iteration: int, outputs: Sequence[Output]) -> Message:
        """`record`, updated with a test's `outputs`. A record for another goal starts afresh."""
        values = [output.value for output in outputs if output.name == self._name]
        value = fmean(values) if values and all(map(math.isfinite, values)) else None
        new = resume_pb2.Best(goal=self._goal)
        if record.goal == self._goal:
            new.CopyFrom(record)
        sign = 1 if self._direction == "max" else -1
        if value is not None and (not new.HasField("value") or sign * (value - new.value) > 0):
            new.value, new.iteration, new.tests_since = value, iteration, 0
        else:
            new.tests_since += 1
        return new

    def is_over(self, record: Message) -> bool:
        """Whether `patience` tests in a row have brought no improvement."""
        return self._patience is not None and record.tests_since >= self._patience

    def describe(self, record: Message) -> str:
        if not record.HasField("value"):
            return f"No test has given a finite {self._name}"
        return f"The best {self._name} is {record.value:g}, at iteration {record.iteration}"

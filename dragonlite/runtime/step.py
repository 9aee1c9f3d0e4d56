"""One training step, for solvers and functions on any device: passes, a check, and the update.

A step is a transaction. A pass writes its statistics and random counters to second buffers, so
until the update a checkpoint can undo it for nothing. The update overwrites the history, but it is
one native call, which no signal cuts short, and it counts its own runs. So after any exception the
step can tell which side of that call it is on, and either undo itself or finish. The update checks
the gradients itself: if one is not finite, it changes nothing and sets the error word.
"""

from __future__ import annotations

import contextvars
import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from dragonlite import errors
from dragonlite.backends.base import Accelerator, Backend, current_loss_scale
from dragonlite.base.interrupts import to_the_end
from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.storage import Checkpoint, Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.executable import Alarm, Ran, journal
from dragonlite.runtime.guard import Guard, Report, Verdict
from dragonlite.runtime.loss_scaling import DynamicLossScale
from dragonlite.runtime.repetition import Repetition
from dragonlite.runtime.update import UpdatePlan, UpdateRule

#: Steps left on a GPU while the host prepares the next. One to run, and one to follow at once.
STEPS_AHEAD = 2
#: Fewer steps than this do not pay for putting them into one call.
LEAST_REPEATS = 8
# The longest that one call of repeated steps should take, since Ctrl-C waits for its end.
_SECONDS_A_CALL = 0.1
#: In seconds. A longer step is not repeated, since the host has time to launch the next meanwhile.
LONGEST_REPEATED_ON_GPU = 2e-3
# Timing a step makes the host wait for a GPU, so long ones are timed ever more rarely, up to this.
_MOST_STEPS_UNTIMED = 256

_T = TypeVar("_T")


class Repeated(NamedTuple):
    steps: int
    #: Gives the loss of the step with this number among them.
    loss: Callable[[int], float]


class Work:
    """What one step does besides updating the weights."""

    passes = 0
    #: What the passes change for good: running statistics, random counters, recurrent state.
    state: Sequence[Storage] = ()

    def pairs(self) -> Sequence[tuple[Tensor, Tensor]]:
        """Each weight, and the tensor whose storage holds its gradient after the passes."""
        raise NotImplementedError

    def can_run_ahead(self) -> bool:
        """Whether no Python looks at results during the step, so that a GPU need not wait."""
        return False

    def can_repeat(self) -> bool:
        """Whether its programs are all that it does, and the same ones would make the next step."""
        return False

    def batch(self) -> Sequence[Storage]:
        """The passes' data, which `loss_error` is to find as they were in the pass that failed."""
        return ()

    def run(self, number: int, alarms: list[Alarm] | None) -> Sequence[Storage]:
        """Run one pass, and return its costs: the values that must be finite."""
        raise NotImplementedError

    def loss(self, costs: Sequence[Array]) -> float:
        return sum(float(cost.sum(dtype=float)) for cost in costs)

    def loss_error(self, costs: Sequence[Array]) -> errors.Error:
        """The error for costs that are not finite. The state has been put back by now."""
        raise NotImplementedError

    def gradient_error(self, gradients: Sequence[Tensor]) -> errors.Error:
        """The error for these gradients, which are not finite.

        The list is empty if later steps have overwritten them.
        """
        raise NotImplementedError

    def before_update(self, loss: float | None) -> None:
        """`loss` is the mean over the passes, or None if a GPU is still working on it."""

    def done(self, loss: float) -> None:
        """The step is known to have been taken."""

    def undone(self) -> None:
        """The step was not taken. This may be called more than once."""


@dataclass(eq=False)
class _Attempt:
    """A step under way, with all that is needed to undo it or to finish it."""

    work: Work
    #: As they were before the step: the rule's iteration, and how often the update had run.
    iteration: int
    runs: int
    checkpoint: Checkpoint
    costs: Sequence[Storage] = ()
    #: Only on a GPU that runs ahead: one for each pass.
    reports: list[Report] = field(default_factory=list)
    #: What a pass raised there, which is held back until the other ranks have caught up.
    error: Exception | None = None


class Step:
    """Takes the steps of one rule. With `leave_steps`, gradients end up holding the step taken."""

    def __init__(self, rule: UpdateRule, leave_steps: bool):
        self._rule, self._leave_steps = rule, leave_steps
        self.update: UpdatePlan | None = None
        #: How often the update has run, as it counts itself, and as the host believes.
        self._runs, self._known_runs = Storage((), INT64), 0
        self._guard, self._scale = Guard(), DynamicLossScale()
        self._in_flight: deque[_Attempt] = deque()
        #: The GPU on which the last step ran ahead, if it did.
        self._gpu: Accelerator | None = None
        #: How many steps on a GPU are still to pass before one is timed, and how many last did.
        self._untimed = self._last_untimed = 0

    @property
    def is_running_ahead(self) -> bool:
        """Whether a GPU has steps that the host has not waited for. All ranks say the same."""
        return bool(self._in_flight)

    def run_and_repeat(
        self, backend: Backend, work: Work, most: int, ahead: Callable[[int], tuple[Storage, Array]]
    ) -> Repeated | None:
        """Take a step, and then, if it is a short one, up to `most` more with no Python in them.

        `ahead` gives the storage of the rule's numbers, and its value at each of so many steps. A
        step that would fail is not taken, so that the next call can raise for it.
        """
        if on_gpu := isinstance(backend, Accelerator):
            self._untimed -= 1
            if self._untimed > 0 or not work.can_repeat():
                self.run(backend, work)
                return None
            self.settle()
        rule, entries, start = self._rule, list[Ran](), time.perf_counter()
        # In a context of its own, so that no interrupt can leave the journal growing for good.
        recording = contextvars.copy_context()
        recording.run(journal.set, entries)
        costs = recording.run(self.run, backend, work)
        self.settle()
        seconds = time.perf_counter() - start
        if on_gpu and seconds > LONGEST_REPEATED_ON_GPU:
            self._last_untimed = min(2 * self._last_untimed + 1, _MOST_STEPS_UNTIMED)
            self._untimed = self._last_untimed
            return None
        # Rounded down to a power of two, so that a GPU can reuse its graph for that count.
        count = min(most, 2 ** int(_SECONDS_A_CALL / seconds).bit_length() // 2)
        distinct = len({ran.call.run for ran in entries}) == len(entries)
        if count < LEAST_REPEATS or not (distinct and work.can_repeat()):
            return None
        if self.update and self.update.needs_python:
            return None
        repetition = Repetition(backend, entries, costs, self._guard.failed)
        before = rule.iteration, self._known_runs

        def undo() -> None:
            repetition.undo()
            rule.iteration, self._known_runs = before

        try:
            numbers, rows = ahead(count)
            while count and (good := self._scaled(repetition.run, numbers, rows[:count])) < count:
                repetition.undo()
                count = good
            rule.iteration, self._known_runs = before[0] + count, before[1] + count
        except BaseException:
            to_the_end(undo)
            raise
        return Repeated(count, lambda step: work.loss(repetition.costs_of(step)))

    def run(self, backend: Backend, work: Work) -> Sequence[Storage]:
        """Take one step. On a GPU, its error may come from a later call, or from `settle`.

        Gives the storages of its last pass's costs.
        """
        gpu = self._gpu_to_run_ahead(backend, work)
        if gpu is not self._gpu:
            self.settle()
            self._gpu = gpu
        attempt = _Attempt(work, self._rule.iteration, self._known_runs, Checkpoint(work.state))
        try:
            if gpu:
                self._launch_ahead(gpu, attempt)
            else:
                loss = self._checked_passes(attempt)
                work.before_update(loss)
                self._update(backend, attempt)
                if self._guard.failed.read():
                    raise work.gradient_error(_not_finite(work.pairs()))
            self._finish(attempt)
        except BaseException:
            to_the_end(partial(self._undo_or_finish, attempt))
            raise
        if attempt.reports:
            attempt.checkpoint = Checkpoint()  # or the next step could not reuse its buffers
            self.settle(leave=STEPS_AHEAD)
        else:
            work.done(loss)
        return attempt.costs

    def _scaled(self, action: Callable[..., _T], *arguments: object) -> _T:
        """Call `action` with this step's loss scale in force."""
        token = current_loss_scale.set(self._scale)
        try:
            return action(*arguments)
        finally:
            current_loss_scale.reset(token)

    def _gpu_to_run_ahead(self, backend: Backend, work: Work) -> Accelerator | None:
        """The back end, if it can take this step with no wait. All ranks choose alike."""
        ranks = self._rule.ranks
        gpu = backend if isinstance(backend, Accelerator) and work.can_run_ahead() else None
        if ranks.size == 1 or (gpu and self._in_flight):
            return gpu
        self.settle()
        # The first step never runs ahead: a rank whose pass fails there has no gradients to send.
        are_joined = self.update is not None and ranks.communicator(backend) is not None
        return gpu if are_joined and ranks.all_agree(gpu is not None) else None

    def _checked_passes(self, attempt: _Attempt) -> float:
        """The mean loss. If a pass fails on any rank, this raises on all."""
        work, total, ranks = attempt.work, 0.0, self._rule.ranks
        try:
            for number in range(work.passes):
                attempt.costs = self._scaled(work.run, number, None)
                costs = [storage.read() for storage in attempt.costs]
                total += work.loss(costs)
                if not math.isfinite(total):
                    costs = [cost.copy() for cost in costs]
                    attempt.checkpoint.restore()
                    raise work.loss_error(costs)
        except Exception as error:
            if ranks.size > 1:
                self._agree_on_failure(error)
            raise
        if ranks.size > 1 and work.passes:
            self._agree_on_failure(None)
        return total / max(work.passes, 1)

    def _agree_on_failure(self, own: Exception | None) -> None:
        """Raise another rank's error, if this one has none."""
        ranks = self._rule.ranks
        if not ranks.all_agree(own is None):
            text = f"{type(own).__name__} {own}" if own else ""
            texts = [x.decode() for x in ranks.gather(text.encode(errors="replace"))]
            rank = next(rank for rank, text in enumerate(texts) if text)
            name, _, message = texts[rank].partition(" ")
            if own is None:  # of the same class, so that every rank can catch it alike
                raise getattr(errors, name, errors.Error)(f"rank {rank} failed: {message}")

    def _update(self, backend: Backend, attempt: _Attempt) -> None:
        rule, pairs = self._rule, attempt.work.pairs()
        if not (self.update and self.update.serves(rule, pairs)):
            self.update = UpdatePlan(
                rule, pairs, self._leave_steps, self._runs, self._guard.failed, self._scale
            )
        rule.ranks.average(self.update.gradients, backend)
        if self._gpu and (peers := rule.ranks.communicator(backend)):
            peers.any(self._guard.failed)
        if pairs:
            rule.prepare()
        attempt.checkpoint.add(self.update.pick_rows(rule, backend))
        self.update(backend)

    def _launch_ahead(self, gpu: Accelerator, attempt: _Attempt) -> None:
        """Launch each pass with its check, and the last with the update too, and do not wait."""
        work, before = attempt.work, copy.copy(attempt.checkpoint)

        def launch(number: int) -> None:
            alarms: list[Alarm] = []
            try:
                attempt.costs = self._scaled(work.run, number, alarms)
            except Exception as error:
                if self._rule.ranks.size == 1:
                    raise
                attempt.error, attempt.costs = attempt.error or error, ()
                self._guard.fail()
            report = self._guard.check(gpu, attempt.costs, alarms, before, work.batch())
            attempt.reports.append(report)
            if number == work.passes - 1:
                work.before_update(None)
                self._update(gpu, attempt)
                if work.state:  # the update may have set the word
                    self._guard.check(gpu, (), (), before, ())

        for number in range(work.passes):
            gpu.launch_together(partial(launch, number))
            attempt.reports[-1].send()

    def _finish(self, attempt: _Attempt) -> None:
        """Count a step whose update has run. This is safe to repeat."""
        if self.update:
            self.update.finish()
        self._rule.iteration, self._known_runs = attempt.iteration + 1, attempt.runs + 1
        if attempt.reports and attempt not in self._in_flight:
            attempt.reports[-1].send()
            self._in_flight.append(attempt)

    def _undo_or_finish(self, attempt: _Attempt) -> None:
        """After an exception, finish the step if its update has run, and otherwise undo it."""
        if not self._gpu and self._guard.failed.read():  # the update ran, and refused
            self._runs.write(np.array(attempt.runs))
            self._guard.reset()
        if int(self._runs.read()) != attempt.runs:
            self._finish(attempt)
            for storage in attempt.checkpoint.snapshots:
                storage.memory.refresh_views()
        else:
            attempt.checkpoint.restore()
            attempt.work.undone()
            # A check may have been launched, even if the interrupt came before its report.
            self._guard.abandoned |= self._gpu is not None

    def settle(self, leave: int = 0) -> None:
        """Wait for all but the last `leave` steps on a GPU, and raise for the first that failed.

        That step and those after it have changed nothing, since their kernels obey the guard.
        """
        while len(self._in_flight) > leave:
            attempt = self._in_flight[0]
            work, verdicts = attempt.work, [report.receive() for report in attempt.reports]
            if failure := next((verdict for verdict in verdicts if verdict.failed), None):
                self._raise_for(attempt, failure)
            self._in_flight.popleft()
            work.done(sum(work.loss(verdict.costs) for verdict in verdicts) / work.passes)
        if self._guard.abandoned and not self._in_flight:
            self._guard.reset()

    def _raise_for(self, attempt: _Attempt, failure: Verdict) -> NoReturn:
        """Go back to the start of a step that failed on the GPU, and raise its error."""
        work, has_its_gradients = attempt.work, len(self._in_flight) == 1
        to_the_end(partial(self._go_back_to, attempt))
        own = attempt.error or failure.bad_index
        if own is None and not math.isfinite(work.loss(failure.costs)):
            own = work.loss_error(failure.costs)
        self._agree_on_failure(own)
        raise own or work.gradient_error(_not_finite(work.pairs()) if has_its_gradients else ())

    def _go_back_to(self, attempt: _Attempt) -> None:
        self._rule.iteration = attempt.iteration
        attempt.work.undone()
        self._guard.bring_back(attempt.work.batch())
        self._guard.reset()
        self._in_flight.clear()


def _not_finite(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [x for _, x in pairs if x.storage and not np.isfinite(x.storage.read()).all()]

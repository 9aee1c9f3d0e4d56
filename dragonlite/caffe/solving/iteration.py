"""A solver's iteration, as the work of a `Step`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dragonlite.caffe.engine.engine import Engine
from dragonlite.caffe.engine.losses import total_loss
from dragonlite.caffe.solving import non_finite
from dragonlite.caffe.solving.display import Display
from dragonlite.caffe.solving.progress import Progress
from dragonlite.caffe.solving.rates import LearningRates
from dragonlite.caffe.solving.rules import follow_policies, varies
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import Error
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.updaters import Updater
from dragonlite.runtime.executable import Alarm
from dragonlite.runtime.operations import HostCall
from dragonlite.runtime.step import Work


class SolverParts(NamedTuple):
    """What a solver's iterations work with."""

    engine: Engine
    settings: SolverSettings
    updater: Updater
    rates: LearningRates
    display: Display
    #: Each is a pair of `on_start` and `on_gradients_ready`.
    callbacks: list[tuple[Callable[[], object], Callable[[], object]]]


def is_due(interval: int, iteration: int) -> bool:
    return interval > 0 and iteration % interval == 0


class Update(Work):
    """Only the update, from the diffs as they are."""

    def __init__(self, parts: SolverParts):
        self._parts, self._engine = parts, parts.engine
        self._number, self._param = parts.updater.iteration, parts.settings.proto
        self._rate_state = parts.rates.current_step, parts.rates.plateau

    def before_update(self, loss: float | None) -> None:
        self._parts.updater.base_lr = self._parts.rates.rate(self._number)
        if varies(self._param, self._number):
            follow_policies(self._parts.updater, self._param, self._number)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return self._parts.updater.pairs

    def gradient_error(self, gradients: Sequence[Tensor]) -> Error:
        return non_finite.gradient_error(self._engine, gradients, self._number)

    def undone(self) -> None:
        self._parts.rates.current_step, self._parts.rates.plateau = self._rate_state


class Iteration(Update):
    """`iter_size` passes and the update, with the callbacks and the display in Caffe's order."""

    def __init__(self, parts: SolverParts):
        super().__init__(parts)
        param = parts.settings.proto
        self._displays = is_due(param.display, self._number)
        self._engine.observers.debug_info = self._displays and param.debug_info
        self.passes, self.state = param.iter_size, self._engine.state

    def can_run_ahead(self) -> bool:
        looks = self._displays or self._parts.callbacks or self._param.lr_policy == "plateau"
        return not looks and self._engine.trains_in_one_program()

    def can_repeat(self) -> bool:
        parts = self._parts
        return (
            self.passes == 1
            and not (varies(self._param, self._number) or self._param.sparse_mode)
            and self.can_run_ahead()
            and type(parts.display.progress).stepped is Progress.stepped
            and bool(pairs := self.pairs())
            and self._engine.trains_without_python({gradient.storage for _, gradient in pairs})
        )

    def batch(self) -> list[Storage]:
        return [
            x for layer in self._engine.layers if isinstance(layer, HostCall) for x in layer.outputs
        ]

    def run(self, number: int, alarms: list[Alarm] | None) -> list[Storage]:
        engine, callbacks = self._engine, self._parts.callbacks
        if callbacks and not number:  # they see the diffs cleared, and may add to them
            engine.clear_parameter_diffs()
            for on_start, _ in callbacks:
                on_start()
        engine.forward_backward(bool(number or callbacks), alarms)
        return engine.losses.factors(engine.whole)

    def loss(self, costs: Sequence[Array]) -> float:
        return total_loss(costs)

    def loss_error(self, costs: Sequence[Array]) -> Error:
        origin = self._parts.settings.source.child("base_lr").origin()
        return non_finite.loss_error(self._engine, total_loss(costs), self._number, origin)

    def before_update(self, loss: float | None) -> None:
        if loss is not None and self._param.lr_policy == "plateau":
            self._parts.rates.follow_loss(self._number, self._parts.display.smoothed_loss(loss))
        super().before_update(loss)
        if loss is not None:
            if self._displays:
                self._parts.display.show(self._number, loss, self._parts.updater.base_lr)
            for _, on_gradients_ready in self._parts.callbacks:
                on_gradients_ready()

    def done(self, loss: float) -> None:
        self._parts.display.losses.append(loss)
        self._parts.display.progress.stepped(self._number + 1, loss)
